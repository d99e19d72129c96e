"""Token ids, log-probabilities and the cache's salt, from Python."""

import pytest
from prometheus_client import REGISTRY

from engine import JobQueue, Request
from engine.runtime.stream import join
from tests.support import models
from tests.support.models import CONTINUE, HEAL, ONE_CHAT

pytestmark = pytest.mark.small_model


def test_one_chat(engine):
    answer = engine.generate(Request(**ONE_CHAT))
    models.assert_one_chat_in_json(answer.text, answer.to_json())
    with JobQueue(engine) as jobs:
        jobs.enqueue(Request(**ONE_CHAT))
        answer = join([event.chunk for event in jobs if event.chunk])
    models.assert_one_chat_in_json(answer.text, answer.to_json())


def test_each_counted_token_has_an_id_and_a_logprob_though_its_text_is_held_back(engine):
    fields = models.RAW | {"prompt": "a: 🦩鬱 x\n" * 4 + "a:", "temperature": 0, "stop": " x\n"}
    chunks = list(engine.stream(Request(**fields, logprobs=0, return_token_ids=True)))
    answer = join(chunks)
    assert all(chunk.text for chunk in chunks[:-1]) and (answer.text, answer.stop_reason) == (" 🦩鬱", " x\n")
    assert len(answer.token_ids) == len(answer.logprobs) == answer.summary.completion_tokens
    assert b"".join(token.bytes for token in answer.logprobs).decode() == " 🦩鬱 x\n"


def test_healing_scores_the_prompt_as_it_was_given(engine):
    answer = engine.generate(Request(**HEAL, logprobs=1, prompt_logprobs=0))
    assert "".join(token.token for token in answer.prompt_logprobs) == HEAL["prompt"]
    assert "".join(token.token for token in answer.logprobs) == ":" + answer.text


def test_a_prompt_of_token_ids(engine):
    request = Request(**models.GREEDY, prompt_token_ids=engine.tokenize(Request(**CONTINUE)))
    models.assert_greedy(engine.generate(request).text, CONTINUE)


@pytest.mark.parametrize(("prompt", "mix"), [("salt " * 70, {}), ("pepper " * 70, {"mix_prompt": "Sing a song " * 30})])
def test_only_the_same_salt_shares_the_cache(engine, prompt, mix):
    def cached_tokens(text, salt):
        def total():
            samples = [sample for metric in REGISTRY.collect() for sample in metric.samples]
            return sum(sample.value for sample in samples if sample.name == "vllm:prefix_cache_hits_total")

        before = total()
        engine.generate(Request(text, **models.RAW, **mix, max_new_tokens=1, cache_salt=salt))
        return total() - before

    assert cached_tokens(prompt.strip(), "one") == 0
    assert cached_tokens(prompt.strip() + " more", "another/" * 100) == 0
    assert cached_tokens(prompt.strip() + " more", "one") > 0
