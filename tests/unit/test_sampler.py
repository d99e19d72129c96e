import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from engine import Request
from engine.backend.protocol import DecodeParams
from engine.decoding.released import Sampler
from engine.settings import installed_device

pytestmark = pytest.mark.each_vllm
SIZE, PROMPT, END = 60, [1, 2, 3, 3], 0
settings = st.fixed_dictionaries(
    {
        "temperature": st.floats(0.1, 2),
        "top_k": st.integers(0, 70),
        "top_p": st.floats(0.05, 1),
        "min_p": st.floats(0, 0.9),
        "repetition_penalty": st.floats(0.5, 2),
        "min_tokens": st.integers(0, 4),
    }
)


def sampler(seed=0, **fields):
    request = Request("-", **fields)
    return Sampler(DecodeParams(request, [PROMPT], 99, request.min_tokens, seed, frozenset([END])))


def probabilities(sampler, row):
    tokens, weights = sampler.distribution(row)
    return np.bincount(tokens, weights, SIZE)


@given(settings, st.integers(0, 999))
def test_distribution_is_that_of_transformers_processors(fields, seed):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(fields["repetition_penalty"]),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), fields["min_tokens"], END),
            transformers.TemperatureLogitsWarper(fields["temperature"]),
            transformers.TopKLogitsWarper(fields["top_k"] or SIZE),
            transformers.TopPLogitsWarper(fields["top_p"]),
            transformers.MinPLogitsWarper(fields["min_p"]),
        ]
    )
    ours, ids = sampler(seed, **fields), list(PROMPT)
    for row in np.random.default_rng(seed).normal(0, 2, (5, SIZE)):
        expected = processors(torch.tensor([ids]), torch.tensor(row)[None]).softmax(-1)[0]
        np.testing.assert_allclose(probabilities(ours, row), expected, atol=1e-9)
        ids.append(ours.sample(row))


def test_draws_follow_the_distribution_and_the_seed():
    row = np.random.default_rng(0).normal(0, 1, SIZE)

    def draws(seed):
        chosen = sampler(seed, top_k=5)
        return [chosen.sample(row) for _ in range(1500)]

    assert draws(0) == draws(0) != draws(1)
    np.testing.assert_allclose(
        np.bincount(draws(0), minlength=SIZE) / 1500, probabilities(sampler(top_k=5), row), atol=0.04
    )


def test_presence_and_frequency_count_only_the_answer():
    chosen = sampler(temperature=1, top_k=0, top_p=1, presence_penalty=0.5, frequency_penalty=0.25)
    for token in (7, 7, 8):
        chosen.sample(np.zeros(SIZE), [token])
    logs = np.log(probabilities(chosen, np.zeros(SIZE)))
    assert logs[[7, 8, PROMPT[0]]] - logs[9] == pytest.approx([-1, -0.75, 0])


@pytest.mark.skipif(installed_device() != "cpu", reason="a change to the CPU worker")
def test_the_cpu_workers_quick_filter_equals_vllms():
    from engine.backend.vllm.cpu.v1 import speed

    logits = torch.randn(6, 3000, generator=torch.Generator().manual_seed(0)) * 3
    k, p = torch.tensor([1, 50, 1024, 2000, 3000, 3000]), torch.tensor([1, 0.95, 0.5, 0.9, 0.8, 1])
    expected = speed._filter_by_sorting(logits.clone(), k, p).softmax(-1)
    torch.testing.assert_close(speed._filter_top(logits, k, p).softmax(-1), expected)
