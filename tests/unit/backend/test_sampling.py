"""Mixing, DRY and XTC on random logits, each against its definition written plainly."""

import math
import random

import numpy as np
import pytest
import torch

from engine.backend.vllm.sampling.batch import BatchSampler, Layout
from engine.backend.vllm.sampling.dry import MAX_PENALTY
from engine.backend.vllm.sampling.options import Sample, SamplerOptions, StepPlan

SIZE = 12
CPU = torch.device("cpu")


def bits(tokens):
    return np.packbits(np.isin(np.arange(SIZE), list(tokens))).tobytes()


def top_k_only(logits, k, p):
    return (
        logits if k is None else logits.masked_fill(logits.argsort(descending=True).argsort() >= k[:, None], -math.inf)
    )


def processed(logits, options, position=0):
    batch = BatchSampler(SIZE, CPU, top_k_only)
    batch.begin(StepPlan([Sample("a", position, None, options)]), ())
    return batch.process(logits[None].clone(), Layout("a", CPU))[0]


def plain_dry(logits, tokens, multiplier, base, allowed, breakers):
    result = list(logits)
    for index, token in enumerate(tokens):
        length = 0
        while length < index and tokens[index - 1 - length] == tokens[-1 - length] not in breakers:
            length += 1
        if length >= allowed and token not in breakers:
            penalty = min(MAX_PENALTY, multiplier * base ** (length - allowed))
            result[token] = min(result[token], logits[token] - penalty)
    return result


@pytest.mark.parametrize("seed", range(20))
def test_dry_in_a_batch_that_changes(seed):
    """Requests come and go, sit steps out, and are resumed."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch, running, finished = BatchSampler(SIZE, CPU, top_k_only), {}, []
    for step in range(40):
        new = set()
        if len(running) < 4:
            dry = rng.uniform(0.1, 3), rng.uniform(1, 4), rng.randint(1, 3)
            tokens = rng.choices(range(rng.randint(1, 4)), k=rng.randint(1, 40))
            running[str(step)] = tokens, dry, rng.sample(range(4), rng.randint(0, 1))
            new.add(str(step))
        names = [name for name in rng.sample(list(running), len(running)) if name in new or rng.random() < 0.8]
        samples = [Sample(name, 0) for name in names]
        for index, name in enumerate(names):
            if name in new or rng.random() < 0.1:
                tokens, dry, breakers = running[name]
                options = SamplerOptions(dry=dry, dry_breakers=bits(breakers))
                samples[index] = Sample(name, 0, None, options, list(tokens))
        batch.begin(StepPlan(samples), finished)
        layout, logits = Layout(["plain", *names], CPU), torch.randn(1 + len(names), SIZE, generator=generator)
        plain, *rows = batch.process(logits.clone(), layout).tolist()
        assert plain == logits[0].tolist()
        sampled = [0]
        for name, row, before in zip(names, rows, logits[1:].tolist(), strict=True):
            tokens, dry, breakers = running[name]
            assert row == pytest.approx(plain_dry(before, tokens, *dry, breakers), rel=1e-4, abs=1e-5)
            sampled.append(rng.choice(tokens))
            tokens.append(sampled[-1])
        batch.finish(torch.tensor(sampled)[:, None], layout)
        finished = [name for name in running if rng.random() < 0.1]
        running = {name: state for name, state in running.items() if name not in finished}


def test_dry_stays_finite_after_a_long_repeat():
    batch = BatchSampler(SIZE, CPU, top_k_only)
    batch.begin(StepPlan([Sample("a", 0, None, SamplerOptions(dry=(0.8, 1.75, 2)), [3] * 8000)]), ())
    assert batch.process(torch.zeros(1, SIZE), Layout("a", CPU))[0].tolist() == [0, 0, 0, -MAX_PENALTY] + [0] * 8


def plain_xtc(logits, temperature, top_k, min_p, threshold):
    """The tokens that are left."""
    ranked = sorted(range(SIZE), key=lambda token: -logits[token])[:top_k]
    weights = {token: math.exp((logits[token] - max(logits)) / temperature) for token in ranked}
    kept = [token for token in ranked if weights[token] >= min_p]
    top = [token for token in kept if weights[token] / sum(map(weights.get, kept)) >= threshold]
    return set(kept) - set(top[:-1])


@pytest.mark.parametrize("seed", range(10))
def test_xtc(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for _ in range(30):
        logits = 2 * torch.randn(SIZE, generator=generator)
        temperature, top_k, min_p = rng.uniform(0.3, 2), rng.choice([1, 5, SIZE]), rng.choice([0, 0.1])
        threshold = rng.choice([0, 0.02, 0.1, 0.2, 0.6])
        row = processed(logits, SamplerOptions(xtc=(1, threshold), truncation=(temperature, top_k, 1, min_p)))
        left = row.isfinite()
        assert set(left.nonzero().flatten().tolist()) == plain_xtc(
            logits.tolist(), temperature, top_k, min_p, threshold
        )
        assert row[left].equal(logits[left])


def test_xtc_keeps_one_of_equal_tokens():
    options = SamplerOptions(xtc=(1, 0.05), truncation=(1, SIZE, 1, 0))
    assert processed(torch.zeros(SIZE), options).isfinite().sum() == 1


def test_when_xtc_acts_follows_from_the_seed():
    def acts(seed):
        options = SamplerOptions(seed=seed, xtc=(0.3, 0.05), truncation=(1, SIZE, 1, 0))
        return [bool(processed(torch.zeros(SIZE), options, position).isinf().any()) for position in range(300)]

    assert acts(1) == acts(1) != acts(2)
    assert 60 < sum(acts(1)) < 120


@pytest.mark.parametrize("alpha", [-10, -0.4, 0, 0.5, 1, 1.4, 10])
def test_a_mix_is_blended_in_float32_and_keeps_a_grammars_mask(alpha):
    logits = torch.randn(5, SIZE, generator=torch.Generator().manual_seed(0)).half()
    logits[4, :3] = -math.inf
    batch = BatchSampler(SIZE, CPU, top_k_only)
    batch.begin(StepPlan([Sample("a", 0, "b", SamplerOptions(alpha=alpha))]), ())
    layout = Layout("bxa", CPU, torch.tensor([0, 0, 1, 2, 0]))  # x has two draft tokens.
    mixed, rows = batch.mix(logits, layout), logits.double().log_softmax(-1)
    assert torch.allclose(mixed[4, 3:].double(), ((1 - alpha) * rows[4] + alpha * rows[0])[3:], atol=1e-4)
    assert mixed[4, :3].tolist() == [-math.inf] * 3 and mixed[:4].equal(logits[:4].float())
    sampled = torch.tensor([[1], [2], [3]])
    batch.finish(sampled, layout)
    assert sampled.tolist() == [[3], [2], [3]]


def test_masks():
    def left(options, position, logits=None):
        return (
            processed(torch.zeros(SIZE) if logits is None else logits, options, position).isfinite().nonzero().tolist()
        )

    options = SamplerOptions(written=[7], first_mask=bits([1]), later_mask=bits([2, 3]))
    assert (left(options, 1), left(options, 2)) == ([[1]], [[2], [3]])
    assert left(options, 1, torch.eye(SIZE)[5].log()) == [[5]]


def test_nothing_is_read_back_from_the_device():
    """A tensor on the meta device has no values, so whatever would wait for a GPU fails on it."""
    meta = torch.device("meta")
    options = SamplerOptions(
        alpha=0.5, first_mask=bits([1]), later_mask=bits([2]), dry=(1, 2, 2), xtc=(1, 0.1), truncation=(1, 5, 0.9, 0.1)
    )
    batch = BatchSampler(SIZE, meta, top_k_only)
    layout = Layout("abc", meta, torch.zeros(4, device=meta))
    for sample in (Sample("a", 0, "b", options, [1, 2, 1]), Sample("a", 1, "b")):
        batch.begin(StepPlan([sample]), ())
        assert batch.process(batch.mix(torch.zeros(4, SIZE, device=meta), layout), layout).shape == (4, SIZE)
        batch.finish(torch.zeros(3, 1, dtype=torch.int32, device=meta), layout)
