"""DRY, the penalty on a token that would extend a repeated sequence.

For each position of a request's tokens, a table holds how many tokens before it match the request's latest ones. A new
token updates that in one pass, so a step's cost grows only in line with the context, however much of it repeats.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...protocol import TokenMask
from .ops import to_device

# The cap is high enough to rule a token out, but finite, so that one can be sampled even if all are penalised.
MAX_PENALTY = 1e4


def match_lengths(tokens: Sequence[int], breakers: TokenMask) -> list[int]:
    """For each position, how many tokens before it equal the last ones, back to a breaker. This is the Z algorithm."""
    backwards, count = tokens[::-1], len(tokens)
    longest = next((index for index, token in enumerate(backwards) if breakers[token]), count)
    lengths, left, right = [0] * (count + 1), 0, 0
    for start in range(1, count if longest else 0):
        length = min(lengths[start - left], right - start) if start < right else 0
        while length < longest and start + length < count and backwards[length] == backwards[start + length]:
            length += 1
        lengths[start] = length
        if start + length > right:
            left, right = start, start + length
    return lengths[:0:-1]


class Repeats:
    """The tables of the requests that use DRY, on the device. Each request has one slot, which is a row of them."""

    def __init__(self, vocabulary_size: int, device: torch.device) -> None:
        self.slots: dict[str, int] = {}
        self._device = device
        self._counts: dict[str, int] = {}
        self._tokens = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self._lengths = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self._breakers = torch.zeros(0, vocabulary_size, dtype=torch.bool, device=device)

    def start(self, request_id: str, tokens: Sequence[int], breakers: TokenMask) -> None:
        self.remove(request_id)
        slot = self.slots[request_id] = min(set(range(len(self.slots) + 1)) - set(self.slots.values()))
        count = self._counts[request_id] = len(tokens)
        self._reserve(slot + 1, count)
        self._tokens[slot, :count] = to_device(np.array(tokens, np.int32), self._device)
        self._lengths[slot].zero_()
        self._lengths[slot, :count] = to_device(np.array(match_lengths(tokens, breakers), np.int32), self._device)
        self._breakers[slot] = to_device(breakers, self._device)

    def remove(self, request_id: str) -> None:
        self.slots.pop(request_id, None)
        self._counts.pop(request_id, None)

    def penalise(
        self, logits: Tensor, request_ids: list[str], multiplier: Tensor, base: Tensor, allowed: Tensor
    ) -> Tensor:
        slots, width = self._select(request_ids)
        tokens, excess = self._tokens[slots, :width].long(), self._lengths[slots, :width] - allowed
        penalty = (multiplier * base ** excess.clamp(min=0)).clamp_(max=MAX_PENALTY)
        penalty.masked_fill_((excess < 0) | self._breakers[slots[:, None], tokens], 0)
        return logits.scatter_reduce_(1, tokens, logits.gather(1, tokens) - penalty, "amin")

    def append(self, request_ids: list[str], sampled: Tensor) -> None:
        slots, width = self._select(request_ids)
        self._reserve(0, width + 1)
        counts = to_device([self._counts[request_id] for request_id in request_ids], self._device)
        matches = self._tokens[slots, :width] == sampled[:, None]
        matches &= torch.arange(width, device=self._device) < counts[:, None]
        matches &= ~self._breakers[slots, sampled.long()][:, None]
        self._lengths[slots, 1 : width + 1] = (self._lengths[slots, :width] + 1) * matches
        self._tokens[slots, counts] = sampled.int()
        for request_id in request_ids:
            self._counts[request_id] += 1

    def _select(self, request_ids: list[str]) -> tuple[Tensor, int]:
        slots = to_device([self.slots[request_id] for request_id in request_ids], self._device)
        return slots, max(self._counts[request_id] for request_id in request_ids)

    def _reserve(self, slots: int, width: int) -> None:
        rows, columns = self._tokens.shape
        more = (0, width - columns + width // 2 if width > columns else 0, 0, max(0, slots - rows))
        if any(more):
            self._tokens, self._lengths = pad(self._tokens, more), pad(self._lengths, more)
            self._breakers = pad(self._breakers, (0, 0, *more[2:]))
