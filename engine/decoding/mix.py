"""Two-prompt mixing: sample each token once, from a blend of two prompts' log-probabilities."""

import asyncio
from collections.abc import AsyncGenerator

import numpy as np

from ..backend.protocol import Backend, DecodeParams, Step
from .heal import HealingPrefix
from .sampler import Row, Sampler

# Stands in for minus infinity, which a zero or negative weight would turn into NaN.
_FLOOR = -1e4


def blend(first: Row, second: Row, alpha: float) -> Row:
    mixed: Row = (1 - alpha) * np.maximum(first, _FLOOR) + alpha * np.maximum(second, _FLOOR)
    return mixed


async def mix(backend: Backend, params: DecodeParams, prefix: HealingPrefix | None) -> AsyncGenerator[Step, None]:
    """Each step is a pair of one-token requests, so between steps a mix holds nothing in the engine."""
    sampler = Sampler(params)
    allowed = prefix.candidates if prefix else None
    answer: list[int] = []
    while len(answer) < params.max_tokens:
        first, second = await backend.next_token_logprobs(
            [ids + answer for ids in params.sequences], params.request.cache_salt
        )
        step = await asyncio.to_thread(sampler.step, blend(first, second, params.request.mix_alpha), allowed)
        yield step
        answer += step.tokens
        allowed = None
