"""What decoding needs from an inference engine."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..limits import Json
from ..request import Request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class DecodeParams:
    """One answer to decode. `request` gives the sampling fields, and the others here replace its own."""

    request: Request
    sequences: list[list[int]]  # The prompt's ids, and for a mix the second prompt's.
    max_tokens: int
    min_tokens: int
    seed: int
    end_tokens: frozenset[int]
    schema: Any = None  # As `Backend.compile_schema` returns it.


class Logprobs(NamedTuple):
    """At one position: the token, and the likeliest tokens with their log-probabilities, the best first."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]


class Step(NamedTuple):
    """New tokens, with their log-probabilities if the request asks for them."""

    tokens: list[int]
    logprobs: Sequence[Logprobs] = ()


class ToolParser(Protocol):
    """Reads tool calls in one model family's syntax."""

    markers: Sequence[str]
    """A call begins with one of these, anywhere in the answer."""
    openings: tuple[str, ...]
    """So does an answer that begins with one of these."""

    def parse(self, text: str, tools: list[Json]) -> tuple[str, list[tuple[str, str]]]:
        """What is left of the text, and each call's name and arguments as JSON."""


class Backend(Protocol):
    """Its coroutines run on the engine's loop. The rest may be used from any thread."""

    context: int
    progress: int
    """It changes while the engine computes, also in a long prefill that has no output yet."""

    @property
    def busy(self) -> bool: ...

    def check(self, request: Request) -> None:
        """Raise `RequestError` for what this engine can't serve as it is configured."""

    async def compile_schema(self, schema: Json, field: str) -> Any:
        """Check that a grammar for this schema is within the limits, or blame `field`."""

    def tokens(self, params: DecodeParams) -> AsyncGenerator[Step, None]:
        """Plain decoding, where the engine samples. Closing the generator stops it."""

    async def next_token_logprobs(
        self, sequences: list[list[int]], cache_salt: str | None = None
    ) -> list["NDArray[np.float32]"]:
        """The log-probability of every token of the vocabulary, after each sequence."""

    async def prompt_logprobs(self, ids: list[int], count: int, cache_salt: str | None) -> list[Logprobs]:
        """For each token but the first, with `count` alternatives."""

    async def describe(self) -> Json:
        """The model runner, kernels and limits that are in use."""

    def halt(self, reason: str) -> None:
        """End the engine's processes at once."""

    async def close(self) -> None: ...
