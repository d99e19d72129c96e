"""Starts an engine on a checkpoint, and compares it with transformers: in float32 on a CPU, and float16 on a GPU."""

import pytest
import torch

from engine import Engine
from engine.settings import installed_device
from tests.support import models

ON_CPU = installed_device() == "cpu"
QUESTION = {"prompt": "What is the capital of France?", "temperature": 0, "max_new_tokens": 12}
# This spans a GPU's KV block, so one of its prefixes has a single uncached token and takes the decode path.
ANSWER = "The capital of France is Paris, which lies on the Seine in the north."
TOLERANCE = 0.002 if ON_CPU else 0.08


def cpu_only(reason):
    return pytest.mark.skipif(not ON_CPU, reason=reason)


def gpu_only(reason):
    return pytest.mark.skipif(ON_CPU, reason=reason)


def start(folder, engine_args=None, **settings):
    # On a GPU, the engine of the last test may not have given its memory back yet.
    own = {"worker_extension_cls": "tests.support.probe.Probe"} if ON_CPU else {"gpu_memory_utilization": 0.3}
    return Engine(
        model=folder, dtype="float32" if ON_CPU else "float16", engine_args=own | (engine_args or {}), **settings
    )


def linear_kernels(engine):
    return engine.describe()["linear_kernels"]


def largest_error(engine, reference):
    """Over each position's 20 likeliest tokens, after a prompt and at every step of an answer."""
    prompt = models.prompt_ids(QUESTION)
    ids = prompt + models.smol_tokenizer().encode(ANSWER)
    rows = reference(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    errors = [models.logprob_error(engine, ids[:end], rows[end - 1]) for end in range(len(prompt), len(ids) + 1)]
    print(f"largest error {max(errors):.5f} with {', '.join(linear_kernels(engine))}")
    return max(errors)


def assert_agrees(engine, reference):
    assert largest_error(engine, reference) < TOLERANCE
