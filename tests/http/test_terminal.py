"""`run` and `chat` with `--url`, against a real model."""

import json

import pytest

from engine.request.outputs import TOKEN_FIELDS
from tests.http.conftest import KEY
from tests.support.models import CHAT, ONE_CHAT, assert_greedy, assert_one_chat_in_json
from tests.support.processes import spout

GREEDY = ("--temperature", "0", "--max-new-tokens", "12")


@pytest.mark.small_model
def test_run_and_chat(server):
    done = spout("run", CHAT["prompt"], *GREEDY, url=f"{server.url}/v1/", api_key=KEY)
    assert done.returncode == 0, done.stderr
    assert_greedy(done.stdout, CHAT)
    chatted = spout("chat", *GREEDY, stdin=f"{CHAT['prompt']}\n/retry\n".encode(), url=server.url, api_key=KEY)
    assert chatted.stdout == f"{done.stdout}\n\n" * 2


@pytest.mark.small_model
def test_one_chat_with_its_log_probabilities(server):
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value)}")
        for name, value in ONE_CHAT.items()
    ]
    lines = [json.loads(line) for line in spout("run", *flags, url=server.url, api_key=KEY).stdout.splitlines()]
    joined = {name: sum((line.get(name, []) for line in lines), []) for name in TOKEN_FIELDS}
    assert_one_chat_in_json("".join(line["text"] for line in lines), lines[-1] | joined)
