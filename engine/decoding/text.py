"""Token ids in, the growth of the cumulative text out, cut at stop strings."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence


class StopMatcher:
    """Passes text through, holding back only what could still become a stop string."""

    def __init__(self, stops: Iterable[str], context: str = "") -> None:
        """A stop string may begin in `context`, the text before ours, which is itself never passed on."""
        self._stops = sorted(set(stops))
        self._openings = re.compile("|".join({re.escape(stop[0]) for stop in self._stops}) or "(?!)")
        self._held = context[self._hold_from(context) :]
        self._held_context = len(self._held)
        self.stopped = False
        self.match = ""
        """The stop string that was found."""

    def push(self, text: str) -> str:
        if not self._held and not self._openings.search(text):
            return text
        seen = len(self._held)
        text = self._held + text
        # The stop that ends first wins, so that the result doesn't depend on how the text was cut up.
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        self.stopped = bool(matches)
        end, cut = min(matches) if matches else (0, self._hold_from(text))
        self.match = text[cut:end]
        released = text[self._held_context : cut]
        self._held = "" if matches else text[cut:]
        self._held_context = max(0, self._held_context - cut)
        return released

    def flush(self) -> str:
        return self._held[self._held_context :]

    def _hold_from(self, text: str) -> int:
        for opening in self._openings.finditer(text):
            tail = text[opening.start() :]
            nearest = bisect_left(self._stops, tail)
            if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                return opening.start()
        return len(text)


class Detokenizer:
    """Each call returns what the whole text has gained. A token costs the same however long that text is."""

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

    def text_of(self, token: int) -> str:
        return self._pieces[token].decode(errors="replace")

    def finish(self) -> str:
        """The held text. A character that the token limit cut in half is left out."""
        return self._matcher.flush()
