"""Banned strings: hold back the tokens that could begin one, and backtrack and resample if one is completed."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..backend.protocol import Backend, DecodeParams, Logprobs, Step, TokenMask
from ..request.errors import RequestError
from .text import StringSet
from .vocabulary import Vocabulary

# How often decoding may backtrack to one position. After that, only the token that completes a string is resampled.
MAX_BACKTRACKS = 4
# Few tokens can complete a banned string that lacks more characters than this, so the vocabulary isn't searched for
# them. Such a token is masked only after it has been sampled.
_MAX_SEARCHED_SUFFIX = 16


class _Text(NamedTuple):
    """The answer so far, case-folded."""

    length: int = 0
    tail: str = ""  # The end of the text that could still become a banned string.
    partial: bytes = b""  # The bytes of an incomplete UTF-8 character.

    def reaches_past(self, offset: int) -> bool:
        return self.length + bool(self.partial) > offset


class _Held(NamedTuple):
    token: int
    logprobs: Sequence[Logprobs]
    text: _Text  # The answer up to and including this token.


@dataclass
class _Branch:
    """The position that decoding last backtracked to. It never backtracks further, so it always terminates."""

    position: int
    allowed: TokenMask  # The tokens that are not known to complete a banned string here.
    tried: list[int] = field(default_factory=list)  # The tokens that were sampled here and led to a banned string.
    backtracks: int = MAX_BACKTRACKS


class BannedStrings:
    """One request's banned strings. Making this searches the vocabulary, so do it in a thread."""

    def __init__(
        self, strings: Sequence[str], vocabulary: Vocabulary, pieces: Sequence[bytes], prefix: str, healed: int | None
    ) -> None:
        """The answer begins with `prefix`. `healed` is the token that healing took off the prompt."""
        self._folded = {string.casefold() for string in strings}
        self._strings = StringSet(self._folded)
        self._vocabulary = vocabulary
        self._pieces = pieces
        self._healed = healed
        # A token that holds a whole banned string is never sampled, so it needs no backtracking.
        self._clean = ~vocabulary.mask(*map(vocabulary.folded.containing, self._folded))
        context = prefix[-max(map(len, self._folded)) - 256 :].encode()
        self._start = self._extend(_Text(), context.removesuffix(b"" if healed is None else pieces[healed]))[0]

    async def decode(self, backend: Backend, params: DecodeParams) -> AsyncGenerator[Step, None]:
        """Like `Backend.tokens`, but it yields only tokens that can't be taken back."""
        written: list[int] = []
        text, branch = self._start, await asyncio.to_thread(self._branch, params, 0, self._start)
        attempt = replace(params, later_tokens=None if self._clean.all() else self._clean)
        if params.first_tokens is not None or not branch.allowed.all():
            attempt = replace(attempt, first_tokens=branch.allowed.copy())
        while len(written) < params.max_tokens:
            held: list[_Held] = []
            match = None
            async with aclosing(backend.tokens(attempt)) as steps:
                async for step in steps:
                    if (match := self._hold(step, held, text, len(written), params)) is not None:
                        break
                    latest = held[-1].text
                    if count := _count_before(held, latest.length - len(latest.tail)):
                        text = held[count - 1].text
                        yield _release(held, count, written)
            if match is None:
                if held:
                    yield _release(held, len(held), written)
                return
            count, branch = await asyncio.to_thread(self._backtrack, params, branch, held, text, len(written), match)
            if count:
                text = held[count - 1].text
                yield _release(held, count, written)
            allowed = branch.allowed & ~self._vocabulary.mask(branch.tried)
            attempt = replace(attempt, written=tuple(written), first_tokens=allowed, seed=next_seed(attempt.seed))

    def _hold(self, step: Step, held: list[_Held], text: _Text, position: int, params: DecodeParams) -> int | None:
        """Add a step's tokens to `held`, up to one that completes a banned string. Returns where that begins."""
        for index, token in enumerate(step.tokens):
            piece = b"" if token in params.end_tokens else self._pieces[token]
            after, match = self._extend(held[-1].text if held else text, piece)
            only_prompt = token == self._healed and position + len(held) == 0
            held.append(_Held(token, step.logprobs[index : index + 1], after))
            if match is not None and not only_prompt:
                return match
        return None

    def _extend(self, text: _Text, piece: bytes) -> tuple[_Text, int | None]:
        data = text.partial + piece
        characters, used = codecs.utf_8_decode(data, "replace", False)
        window = text.tail + characters.casefold()
        offset = text.length - len(text.tail)
        span = self._strings.find(window, len(text.tail))
        after = _Text(offset + len(window), window[self._strings.hold_from(window) :], data[used:])
        return after, offset + span[0] if span else None

    def _backtrack(
        self, params: DecodeParams, branch: _Branch, held: list[_Held], text: _Text, position: int, match: int
    ) -> tuple[int, _Branch]:
        """How many of the held tokens stay, and what may follow them."""
        count, last = _count_before(held, match), len(held) - 1
        if position + count == branch.position and (not branch.backtracks or held[count].token in branch.tried):
            count = last
        token = held[count].token
        if position + count != branch.position:
            branch = self._branch(params, position + count, held[count - 1].text if count else text)
        elif count == last and not branch.allowed[token]:  # vLLM samples a masked token only if all are masked.
            if not branch.tried:
                raise RequestError("banned_strings", "leave no token with which the answer could go on")
            branch.tried, branch.backtracks = [], 0
        if count == last:
            branch.allowed[token] = False
        else:
            branch.tried.append(token)
            branch.backtracks -= 1
        return count, branch

    def _branch(self, params: DecodeParams, position: int, text: _Text) -> _Branch:
        tails = [] if text.partial else [text.tail[start:] for start in range(len(text.tail))]
        rests = {
            string[len(tail) :]
            for tail in tails
            for string in self._folded
            if 0 < len(string) - len(tail) <= _MAX_SEARCHED_SUFFIX and string.startswith(tail)
        }
        allowed = self._clean & ~self._vocabulary.mask(*map(self._vocabulary.folded.starting_with, rests))
        if position == 0 and params.first_tokens is not None and self._healed is not None:
            allowed &= params.first_tokens
            allowed[self._healed] = True  # It only restores the prompt, so it adds no text to the answer.
        return _Branch(position, allowed)


def next_seed(seed: int) -> int:
    """The seed for a restarted request. With the same seed, the CPU's sampler would repeat its random numbers."""
    return (seed * 6364136223846793005 + 1) % 2**63


def _count_before(held: list[_Held], offset: int) -> int:
    """How many of these tokens end before the character at `offset`."""
    return next((index for index, one in enumerate(held) if one.text.reaches_past(offset)), len(held))


def _release(held: list[_Held], count: int, written: list[int]) -> Step:
    step = Step([one.token for one in held[:count]], [entry for one in held[:count] for entry in one.logprobs])
    written += step.tokens
    del held[:count]
    return step
