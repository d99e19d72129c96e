import openai
import pytest

from tests.support import models
from tests.support.models import CHAT, assert_greedy
from tests.support.processes import Server

KEY = "test-key"


@pytest.fixture(scope="package")
def server():
    with Server("serve", "--port", "0", api_key=KEY, max_concurrency=32, max_queue=2) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server
        assert server.process.poll() is None
        with server.events("/generate/", CHAT | {"stream": True}) as events:
            server.process.terminate()
            assert_greedy("".join(data["response"] for _, data in events), CHAT)
        assert server.process.wait(20) == 0
        server.assert_gone()
        assert "Traceback" not in server.log and CHAT["prompt"] not in server.log and KEY not in server.log


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture
def model():
    return models.SETTINGS["model"]
