"""One answer, from the steps of its decoding to its text, tool calls and log-probabilities."""

import asyncio
from collections.abc import Iterable

from ..backend.protocol import DecodeParams, Logprobs, Step
from ..messages import ToolCall
from ..outputs import TokenLogprob
from .output_format import OutputFormat, ToolCallFilter
from .text import Detokenizer
from .vocabulary import Vocabulary

# JSON has no infinity. OpenAI's API gives this for a token that can't occur.
_LEAST_LOGPROB = -9999.0


def token_logprobs(positions: Iterable[Logprobs], vocabulary: Vocabulary) -> list[TokenLogprob]:
    def entry(token: int, logprob: float, rank: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        return TokenLogprob(token, vocabulary.pieces_with_special[token], max(_LEAST_LOGPROB, logprob), rank, top)

    return [
        entry(token, logprob, rank, tuple(entry(*other, place) for place, other in enumerate(top, 1)))
        for token, logprob, rank, top in positions
    ]


class Answer:
    def __init__(self, params: DecodeParams, detokenizer: Detokenizer, output_format: OutputFormat) -> None:
        self._params = params
        self._request = params.request
        self._detokenizer = detokenizer
        self._format = output_format
        self._calls = ToolCallFilter(output_format) if self._request.offers_tools else None
        self._end_token: int | None = None

    @property
    def ended(self) -> bool:
        """Whether an end token or a stop string has come."""
        return self._end_token is not None or self._detokenizer.stopped

    @property
    def tokens(self) -> int:
        return self._detokenizer.tokens + (self._end_token is not None)

    @property
    def stop_reason(self) -> str | int | None:
        if self._detokenizer.stop_string in self._request.stop:
            return self._detokenizer.stop_string
        return self._end_token if self._end_token in (self._request.stop_token_ids or ()) else None

    def push(self, step: Step) -> str:
        """The text that can go out now."""
        tokens = step.tokens
        ends = tokens[-1] in self._params.end_tokens
        text = self._detokenizer.push(tokens[:-1] if ends else tokens)
        if ends and not self._detokenizer.stopped:
            self._end_token = tokens[-1]
        return self._pass(text)

    async def finish(self) -> tuple[str, tuple[ToolCall, ...]]:
        """The text that was held back, and the tool calls."""
        text = self._pass(self._detokenizer.finish())
        calls: tuple[ToolCall, ...] = ()
        if self._calls:
            held, may_hold_calls = self._calls.held()
            held, calls = await asyncio.to_thread(self._format.split, held) if may_hold_calls else (held, ())
            text += held
        if self._request.include_stop_str_in_output and (reason := self.stop_reason) is not None:
            text += reason if isinstance(reason, str) else self._detokenizer.text_of(reason)
        return text, calls

    def _pass(self, text: str) -> str:
        return self._calls.push(text) if self._calls else text
