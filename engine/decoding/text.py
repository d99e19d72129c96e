"""Incremental detokenisation, and matching of stop strings."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence


class StringSet:
    """Strings to look for in a text that grows."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(set(strings))
        self.openings = re.compile("|".join({re.escape(string[0]) for string in self._strings}) or "(?!)")

    def find(self, text: str, seen: int) -> tuple[int, int] | None:
        """The start and end of a match that ends after the first `seen` characters.

        The one that ends first wins, so that the result doesn't depend on how the text was cut up.
        """
        matches = [
            (start + len(string), start)
            for string in self._strings
            if (start := text.find(string, max(0, seen - len(string) + 1))) >= 0
        ]
        return min(matches)[::-1] if matches else None

    def hold_from(self, text: str) -> int:
        """The start of the longest suffix of `text` that could still become one of the strings."""
        for opening in self.openings.finditer(text):
            tail = text[opening.start() :]
            nearest = bisect_left(self._strings, tail)
            if nearest < len(self._strings) and self._strings[nearest].startswith(tail):
                return opening.start()
        return len(text)


class StopMatcher:
    """Passes text through, holding back only what could still become a stop string."""

    def __init__(self, stops: Iterable[str], context: str = "") -> None:
        """A stop string may begin in `context`, which comes before the pushed text and is never output."""
        self._stops = StringSet(stops)
        self._held = context[self._stops.hold_from(context) :]
        self._held_context = len(self._held)
        self.stopped = False
        self.match = ""
        """The stop string that was found."""

    def push(self, text: str) -> str:
        if not self._held and not self._stops.openings.search(text):
            return text
        seen = len(self._held)
        text = self._held + text
        span = self._stops.find(text, seen)
        self.stopped = span is not None
        cut, end = span or (self._stops.hold_from(text), 0)
        self.match = text[cut:end]
        released = text[self._held_context : cut]
        self._held = "" if span else text[cut:]
        self._held_context = max(0, self._held_context - cut)
        return released

    def flush(self) -> str:
        return self._held[self._held_context :]


class Detokenizer:
    """Each call returns only the new text. A token costs the same however long the answer is."""

    def __init__(
        self, pieces: Sequence[bytes], stops: Iterable[str] = (), healed: bytes = b"", strip_space: bool = False
    ) -> None:
        """The first token begins with `healed`, the prompt's last bytes, which are not output."""
        self._pieces = pieces
        self._skip = len(healed)
        self._strip_space = strip_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._matcher = StopMatcher(stops, healed.decode(errors="ignore"))
        self.tokens = 0

    @property
    def stopped(self) -> bool:
        return self._matcher.stopped

    @property
    def stop_string(self) -> str:
        return self._matcher.match

    def push(self, tokens: Iterable[int]) -> str:
        gained = ""
        for token in tokens:
            self.tokens += 1
            piece = self._pieces[token]
            if self._skip:
                piece, self._skip = piece[self._skip :], 0
            elif self._strip_space and piece:
                piece, self._strip_space = piece.removeprefix(b" "), False
            gained += self._matcher.push(self._utf8.decode(piece))
            if self._matcher.stopped:
                break
        return gained

    def push_text(self, text: str) -> str:
        """Like `push`, for one token that has already been decoded."""
        self.tokens += 1
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        return self._matcher.push(text)

    def text_of(self, token: int) -> str:
        return self._pieces[token].decode(errors="replace")

    def finish(self, rest: str = "") -> str:
        """Release the held text and `rest`, which the reasoning splitter held. An incomplete character is dropped."""
        return (self._matcher.push(rest) if rest else "") + self._matcher.flush()
