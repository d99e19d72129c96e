import re

import pytest

from tests.support.models import CHAT, ENDLESS, HEAL, MIX, RAW

COUNTING = RAW | {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_new_tokens": 30}
SERIES = (
    *("request_success_total", "time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"),
    *("prompt_tokens_total", "request_prompt_tokens_sum", "generation_tokens_total", "request_generation_tokens_sum"),
)


def read(server, name, label=""):
    values = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", server.http.get("/metrics").text, re.MULTILINE)
    return sum(map(float, values))


@pytest.mark.parametrize(
    "fields",
    [MIX, COUNTING | {"stop": " 7"}, COUNTING | {"banned_strings": "6, 7"}, HEAL, CHAT | {"prompt_logprobs": 0}],
    ids=["mix", "stop", "ban", "healing", "scoring"],
)
def test_an_answer_counts_once_with_its_own_tokens(server, fields):
    def counts():
        return [read(server, name) for name in SERIES] + [read(server, SERIES[0], "abort")]

    before, answer = counts(), server.http.post("/generate/", json=fields).json()
    tokens = [answer["prompt_tokens"]] * 2 + [answer["completion_tokens"]] * 2
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 1, *tokens, 0]


def test_tokens_count_as_they_come_and_a_caller_who_leaves_is_an_abort(server):
    tokens, aborts = read(server, "generation_tokens_total"), read(server, "request_success_total", "abort")
    with server.events("/generate/", ENDLESS | {"stream": True}) as events:
        next(events)
        assert read(server, "generation_tokens_total") > tokens
    server.wait_for(lambda: read(server, "request_success_total", "abort") == aborts + 1)
    server.wait_for(lambda: re.search(r"status=200 .* finish_reason=cancelled", server.log.splitlines()[-1]))
