"""N-gram guesses for a CPU. vLLM's own proposer spends seconds of each start compiling, and always guesses as far.

A CPU pays for every token that it checks, so this one guesses further only after a longer match and in a smaller batch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The length of a match, longest first, and how many tokens to guess after it.
_GUESSES = ((8, 7), (5, 4), (3, 2), (2, 1))
# Beyond this many rows, a step's time is nearly all arithmetic, and a guess saves too little to be worth checking.
_MOST_ROWS = 16


def guess(tokens: NDArray[np.int32], most: int) -> list[int]:
    """What followed the last earlier occurrence of the longest ending."""
    data, width = tokens.tobytes(), tokens.itemsize
    for length, count in _GUESSES:
        start = data.rfind(data[-length * width :], 0, -width)
        if start >= 0 and start % width == 0:
            return list(tokens[start // width + length :][: min(count, most)].tolist())
    return []


class NgramProposer:
    """vLLM loads this as a `custom_class` of speculation."""

    def __init__(self, config: Any) -> None:
        self._most = config.speculative_config.num_speculative_tokens
        self._context = config.model_config.max_model_len

    def load_model(self, _target: Any) -> None:
        """There are no weights, but the CPU's runner calls this."""

    def propose(
        self, sampled: list[list[int]], lengths: NDArray[np.int32], tokens: NDArray[np.int32], **_: Any
    ) -> list[list[int]]:
        most = min(self._most, _MOST_ROWS // max(1, len(sampled)) - 1)
        return [
            guess(tokens[row, :length], min(most, self._context - length)) if new and most > 0 else []
            for row, (new, length) in enumerate(zip(sampled, lengths.tolist(), strict=False))
        ]
