"""What every way of decoding is given."""

from dataclasses import dataclass
from typing import Any

from ..request import Request


@dataclass(frozen=True)
class Task:
    request: Request  # For its sampling fields; those below replace its own.
    sequences: list[list[int]]
    max_tokens: int
    min_tokens: int
    seed: int
    end_tokens: frozenset[int]
    schema: Any = None
