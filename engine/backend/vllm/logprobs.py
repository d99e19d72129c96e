"""Reads vLLM's `FlatLogprobs`."""

from typing import Any

from ..protocol import Logprobs


def read_logprobs(flat: Any, count: int) -> list[Logprobs]:
    """Each position has the token itself, and then the `count` likeliest ones."""
    ids, values, positions = flat.token_ids, flat.logprobs, []
    for start, end in zip(flat.start_indices, flat.end_indices, strict=True):
        if end == start:  # A prompt's first position is empty.
            continue
        token, logprob, rank = ids[start], values[start], flat.ranks[start]
        top = list(zip(ids[start + 1 : end], values[start + 1 : end], strict=True))
        if len(top) < count:  # When vLLM merges steps for a slow reader, it omits the sampled token from the top.
            top.insert(rank - 1, (token, logprob))
        positions.append(Logprobs(token, logprob, rank, top))
    return positions
