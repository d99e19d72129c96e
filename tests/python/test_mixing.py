from functools import cache

import pytest
import torch
from prometheus_client import REGISTRY

from engine import Request, RequestError
from engine.settings import installed_device
from engine.stream import join
from tests.support.models import CHAT, assert_greedy, decode, generate, mix_reference, prompt_ids

ALPHAS = [-0.4, 0, 0.5, 1, 1.4]
SHORT = {"prompt": "Describe a cat."}
LONG = {"prompt": "The sea was calm and grey that morning. " * 16 + "Describe the weather."}
MIXED = SHORT | {"mix_prompt": LONG["prompt"], "temperature": 0, "max_new_tokens": 10}


@cache
def reference(alpha):
    return decode(mix_reference(prompt_ids(SHORT), prompt_ids(LONG), alpha, 10))


def counter(name):
    families = (family for family in REGISTRY.collect() if family.name == f"vllm:{name}")
    return sum(sample.value for family in families for sample in family.samples if sample.name.endswith("_total"))


@pytest.mark.small_model
@pytest.mark.parametrize("alpha", ALPHAS)
def test_greedy_mixing_equals_the_reference(engine, alpha):
    chunks = list(engine.stream(Request(**MIXED, mix_alpha=alpha)))
    assert join(chunks).text == reference(alpha)
    assert len(chunks) > 1


@pytest.mark.small_model
def test_mixing_is_exact_under_load_and_preemption(engine):
    before = counter("num_preemptions")
    mixes = [engine.stream(Request(**MIXED, mix_alpha=alpha)) for alpha in ALPHAS]
    crowd = [engine.stream(Request(f"{n}. Count.", min_tokens=70, max_new_tokens=70)) for n in range(10)]
    plain = engine.stream(Request(**CHAT))
    assert [join(list(stream)).text for stream in mixes] == [reference(alpha) for alpha in ALPHAS]
    assert_greedy(join(list(plain)).text, CHAT)
    assert all(join(list(stream)).summary.completion_tokens == 70 for stream in crowd)
    assert counter("num_preemptions") > before


@pytest.mark.small_model
@pytest.mark.skipif(installed_device() != "cpu", reason="only the CPU reuses partly filled blocks")
def test_each_step_computes_one_token_of_each_prompt_and_stays_exact(engine):
    def computed():
        return counter("prefix_cache_queries") - counter("prefix_cache_hits")

    first, second = {"prompt": "Tell a long story."}, {"prompt": "Write an essay on the history of the sea."}
    before, tokens = computed(), 40  # Enough to fill a block and begin the next.
    answer = engine.generate(Request(**first, mix_prompt=second["prompt"], temperature=0, max_tokens=tokens))
    assert answer.text == decode(mix_reference(prompt_ids(first), prompt_ids(second), 0.5, tokens))
    assert 2 * tokens <= computed() - before <= answer.summary.prompt_tokens + len(prompt_ids(second)) + 2 * tokens


@pytest.mark.small_model
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_negative_alpha_is_transformers_guidance(engine, penalty):
    negative = torch.tensor([prompt_ids(LONG)])
    guided = generate(
        prompt_ids(SHORT), 10, guidance_scale=1.4, negative_prompt_ids=negative, repetition_penalty=penalty
    )
    assert engine.generate(Request(**MIXED, mix_alpha=-0.4, repetition_penalty=penalty)).text == decode(guided)


def test_the_error_says_which_prompt_is_too_long(engine):
    long = "word " * 600
    for field in ("prompt", "mix_prompt", "mix_system_prompt"):
        with pytest.raises(RequestError, match=f"^{field}: comes to"):
            engine.generate(Request(**{"prompt": "Hi", "mix_prompt": "Ho", field: long}))


def test_mixes_cannot_starve_plain_requests(engine):
    mixes = [engine.stream(Request("Count.", mix_prompt="Sing.", min_tokens=400)) for _ in range(70)]
    try:
        assert engine.generate(Request("Hi", max_tokens=1)).summary.completion_tokens == 1
        assert sum(stream.started for stream in mixes) <= 16
    finally:
        for stream in mixes:
            stream.cancel()
