import pytest
import torch
from prometheus_client import REGISTRY

from engine import Request, RequestError
from engine.runtime.stream import join
from tests.support.models import CHAT, RAW, assert_greedy, decode, generate, mix_reference, prompt_ids

ALPHAS = [-0.4, 0, 0.5, 1, 1.4]
SHORT = {"prompt": "Describe a cat."}
LONG = {"prompt": "The sea was calm and grey that morning. " * 16 + "Describe the weather."}
MIXED = SHORT | {"mix_prompt": LONG["prompt"], "temperature": 0, "max_new_tokens": 10}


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
def test_a_mix_is_one_request_to_vllm_and_stays_exact_across_blocks(engine):
    first, second = {"prompt": "Tell a long story."}, {"prompt": "Write an essay on the history of the sea."}
    before, tokens = counter("request_success"), 40  # Enough to fill a block and begin the next.
    answer = engine.generate(Request(**first, mix_prompt=second["prompt"], temperature=0, max_tokens=tokens))
    assert answer.text == decode(mix_reference(prompt_ids(first), prompt_ids(second), 0.5, tokens))
    assert counter("request_success") == before + 1


@pytest.mark.small_model
@pytest.mark.parametrize("lengths", [(1, 1), (1, 40), (33, 1), (33, 65), (64, 32)])
def test_prompts_of_one_token_or_one_past_a_cached_block(engine, lengths):
    first, second = (RAW | {"prompt": word * length} for word, length in zip((" sea", " sand"), lengths, strict=True))
    request = Request(**first, mix_prompt=second["prompt"], temperature=0, max_tokens=4)
    right = decode(mix_reference(prompt_ids(first), prompt_ids(second), 0.5, 4))
    assert [engine.generate(request).text for _ in ("cold", "warm")] == [right] * 2


def test_a_mix_ends_where_the_kv_cache_does(engine):
    fields = RAW | {"prompt": " sea" * 380, "ignore_eos": True, "max_new_tokens": 50}
    summary = engine.generate(Request(**fields, mix_prompt=" sand" * 380)).summary
    assert summary.finish_reason == "length" and 0 < summary.completion_tokens <= 5
    with pytest.raises(RequestError, match=r"^mix_prompt: .* doesn't fit in the KV cache"):
        engine.generate(Request(**fields, mix_prompt=" sand" * 400))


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
    mixes = [engine.stream(Request("Count.", **RAW, mix_prompt="Sing.", min_tokens=8, max_tokens=8)) for _ in range(70)]
    try:
        assert engine.generate(Request("Hi", max_tokens=1)).summary.completion_tokens == 1
        assert sum(stream.started for stream in mixes) <= 32  # Mixes hold at most `max_mixes` of the slots.
    finally:
        for stream in mixes:
            stream.cancel()
