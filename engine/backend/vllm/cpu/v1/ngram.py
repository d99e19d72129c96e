"""An n-gram proposer for a CPU. vLLM's own compiles for seconds at each start, and has one fixed draft length.

Verifying a draft token is costly on a CPU, so a long draft needs a long match and a small batch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Pairs of an n-gram's length, longest first, and how many draft tokens a match of that length gets.
_DRAFT_LENGTHS = ((8, 7), (5, 4), (3, 2), (2, 1))
# Beyond this many tokens a step is compute-bound, and verifying a draft token costs more than it saves.
_MAX_STEP_TOKENS = 16


def draft_tokens(tokens: NDArray[np.int32], limit: int) -> list[int]:
    """Find the longest suffix of `tokens` that occurred before, and return what followed its latest occurrence."""
    data, width = tokens.tobytes(), tokens.itemsize
    for length, count in _DRAFT_LENGTHS:
        start = data.rfind(data[-length * width :], 0, -width)
        if start >= 0 and start % width == 0:
            return list(tokens[start // width + length :][: min(count, limit)].tolist())
    return []


class NgramProposer:
    """vLLM loads this as a `custom_class` of speculation."""

    def __init__(self, config: Any) -> None:
        self._max_draft_tokens = config.speculative_config.num_speculative_tokens
        self._context = config.model_config.max_model_len

    def load_model(self, _target: Any) -> None:
        """There are no weights, but the CPU's runner calls this."""

    def propose(
        self, sampled: list[list[int]], lengths: NDArray[np.int32], tokens: NDArray[np.int32], **_: Any
    ) -> list[list[int]]:
        limit = min(self._max_draft_tokens, _MAX_STEP_TOKENS // max(1, len(sampled)) - 1)
        return [
            draft_tokens(tokens[row, :length], min(limit, self._context - length)) if new and limit > 0 else []
            for row, (new, length) in enumerate(zip(sampled, lengths.tolist(), strict=False))
        ]
