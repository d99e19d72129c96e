import pytest
import replicate

from tests.support import models
from tests.support.models import CHAT, ENDLESS, assert_greedy

from .conftest import KEY


@pytest.fixture
def client(server):
    return replicate.Client(KEY, base_url=f"{server.url}/replicate", trust_env=False)


def test_run_and_stream(client):
    assert_greedy("".join(client.run("any/model:version", input=CHAT)), CHAT)
    assert_greedy("".join(map(str, client.stream("any/model", input=CHAT))), CHAT)


@pytest.mark.small_model
def test_one_chat(client):
    prediction = client.predictions.create(version="any", input=models.ONE_CHAT, wait=True)
    models.assert_one_chat_in_json("".join(prediction.output), prediction.metrics)


def test_a_cancel_empties_the_engine(server, client):
    prediction = client.predictions.create(deployment="any/name", input=ENDLESS)
    events = prediction.stream()
    assert str(next(events))
    prediction.cancel()
    assert prediction.status == "canceled" and "canceled" in list(events)[-1].data
    server.wait_until_idle()
