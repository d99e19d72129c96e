"""Two-prompt mixing: sample each token once, from a blend of two prompts' log-probabilities."""

import asyncio
from collections.abc import AsyncGenerator

import numpy as np

from ..backend.client import Backend
from .heal import Wound
from .sampler import Row, Sampler
from .task import Task

# Stands in for minus infinity, which a zero or negative weight would turn into NaN.
_FLOOR = -1e4


def blend(first: Row, second: Row, alpha: float) -> Row:
    mixed: Row = (1 - alpha) * np.maximum(first, _FLOOR) + alpha * np.maximum(second, _FLOOR)
    return mixed


async def mix(backend: Backend, task: Task, wound: Wound | None) -> AsyncGenerator[list[int], None]:
    """Each step is a pair of one-token requests, so between steps a mix holds nothing in the engine."""
    sampler = Sampler(task)
    allowed = wound.candidates if wound else None
    answer: list[int] = []
    while len(answer) < task.max_tokens:
        first, second = await backend.rows([ids + answer for ids in task.sequences])
        token = await asyncio.to_thread(sampler.sample, blend(first, second, task.request.mix_alpha), allowed)
        yield [token]
        answer.append(token)
        allowed = None
