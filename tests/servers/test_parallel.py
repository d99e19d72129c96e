import pytest

from engine.settings import installed_device
from tests.support.models import CHAT, CONTINUE, MIX, assert_greedy
from tests.support.processes import Server, together


@pytest.mark.slow
@pytest.mark.small_model
@pytest.mark.skipif(installed_device() != "cpu", reason="needs a device for each worker")
@pytest.mark.parametrize("kind", ["pipeline", "data"])
def test_two_workers_give_the_text_of_one(kind):
    with Server("serve", "--port", "0", engine_args=f'{{"{kind}_parallel_size": 2}}') as server:
        assert sum("Worker" in process.name() or "_DP" in process.name() for process in server.family) >= 2
        answers = together(lambda fields: server.http.post("/generate/", json=fields).json(), [CHAT, CONTINUE, MIX] * 2)
        for answer, fields in zip(answers, [CHAT, CONTINUE, CHAT] * 2, strict=True):
            assert_greedy(answer["response"], fields)
        server.process.kill()
        server.assert_gone()
