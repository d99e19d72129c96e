"""Token healing: take the prompt's last token back, and let the model choose among its extensions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from ..backend.protocol import Backend, DecodeParams, Step
from ..compat import released_names
from ..errors import RequestError
from .sampler import Sampler
from .vocabulary import Vocabulary

__getattr__ = released_names(__name__)


@dataclass(frozen=True)
class HealingPrefix:
    """The bytes that the first token must begin with, and the tokens that do."""

    removed: bytes
    candidates: list[int]


def remove_last_token(
    params: DecodeParams, vocabulary: Vocabulary, controls: frozenset[int]
) -> tuple[DecodeParams, HealingPrefix | None]:
    """Take off the last token, unless it is a control token, which nothing extends."""
    last = params.sequences[0][-1]
    if any(ids[-1] != last for ids in params.sequences):
        raise RequestError("token_healing", "needs both prompts of a mix to end in the same token")
    if last in controls | params.end_tokens or not (removed := vocabulary.pieces[last]):
        return params, None
    if any(len(ids) < 2 for ids in params.sequences):
        raise RequestError("token_healing", "needs a prompt of at least two tokens")
    return replace(params, sequences=[ids[:-1] for ids in params.sequences]), HealingPrefix(
        removed, vocabulary.extensions(removed)
    )


async def heal(backend: Backend, params: DecodeParams, prefix: HealingPrefix) -> AsyncGenerator[Step, None]:
    # vLLM's `allowed_token_ids` can replace the whole row once its GPU runner takes more than 1,024 of them.
    (row,) = await backend.next_token_logprobs(params.sequences, params.request.cache_salt)
    first = Sampler(params).step(row, prefix.candidates)
    yield first
    if params.max_tokens > 1:
        rest = replace(
            params,
            sequences=[params.sequences[0] + first.tokens],
            max_tokens=params.max_tokens - 1,
            min_tokens=max(0, params.min_tokens - 1),
        )
        async with aclosing(backend.tokens(rest)) as steps:
            async for step in steps:
                yield step
