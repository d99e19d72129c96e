"""Token healing: take the prompt's last token back, and let the model choose among its extensions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from ..backend.client import Backend
from ..request import RequestError
from ..vocabulary import Vocabulary
from .sampler import Sampler
from .task import Task


@dataclass(frozen=True)
class Wound:
    """The bytes taken off a prompt, and the tokens that can put them back."""

    removed: bytes
    candidates: list[int]


def reopen(task: Task, vocabulary: Vocabulary, controls: frozenset[int]) -> tuple[Task, Wound | None]:
    """Take off the last token, unless it is a control token, which nothing extends."""
    last = task.sequences[0][-1]
    if any(ids[-1] != last for ids in task.sequences):
        raise RequestError("token_healing", "needs both prompts of a mix to end in the same token")
    if last in controls | task.end_tokens or not (removed := vocabulary.pieces[last]):
        return task, None
    if any(len(ids) < 2 for ids in task.sequences):
        raise RequestError("token_healing", "needs a prompt of at least two tokens")
    return replace(task, sequences=[ids[:-1] for ids in task.sequences]), Wound(removed, vocabulary.extensions(removed))


async def heal(backend: Backend, task: Task, wound: Wound) -> AsyncGenerator[list[int], None]:
    # vLLM's `allowed_token_ids` can replace the whole row once its GPU runner takes more than 1,024 of them.
    (row,) = await backend.rows(task.sequences)
    token = Sampler(task).sample(row, wound.candidates)
    yield [token]
    if task.max_tokens > 1:
        rest = replace(
            task,
            sequences=[[*task.sequences[0], token]],
            max_tokens=task.max_tokens - 1,
            min_tokens=max(0, task.min_tokens - 1),
        )
        async with aclosing(backend.tokens(rest)) as steps:
            async for tokens in steps:
                yield tokens
