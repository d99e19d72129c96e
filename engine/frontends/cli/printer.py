"""Prints a reply as it comes: the answer on stdout, and the reasoning on stderr."""

import sys

from ...outputs import Chunk


class ReplyPrinter:
    def __init__(self) -> None:
        self._thinking = False

    def show(self, chunk: Chunk) -> None:
        aside = chunk.reasoning
        self._thinking |= bool(aside)
        if self._thinking and (chunk.text or chunk.summary):
            aside, self._thinking = aside + "\n\n", False
        if chunk.summary and chunk.summary.warning:
            aside += f"spout: {chunk.summary.warning}"
        print(aside, end="", file=sys.stderr, flush=True)
        print(chunk, end="", flush=True)
