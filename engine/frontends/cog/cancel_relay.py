"""A script that sits in the control channel between Cog's server and its worker, and repeats cancels.

A cancel names a slot, and travels apart from the prediction, so it can arrive first. The relay repeats it until the
worker reports that slot idle, which is always before the server gives the slot to another prediction.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

REPEAT_EVERY = 0.01
REPEAT_FOR = 2.0
# A cancel this many seconds after its slot went idle may be for the prediction that has just ended. Repeating it would
# cancel the next one.
MAY_BE_LATE = 0.1


class Cancels:
    """The cancels that are still to be repeated. Times are in seconds."""

    def __init__(self) -> None:
        self._pending: dict[str, tuple[bytes, float]] = {}
        self._idle_since: dict[str, float] = {}

    def observe(self, frame: bytes, now: float) -> None:
        message = json.loads(frame[4:])
        slot = message.get("slot")
        if message["type"] == "idle":
            self._idle_since[slot] = now
            self._pending.pop(slot, None)
        elif message["type"] == "cancel" and now - self._idle_since.get(slot, -MAY_BE_LATE) >= MAY_BE_LATE:
            self._pending[slot] = frame, now + REPEAT_FOR

    def due(self, now: float) -> list[bytes]:
        self._pending = {slot: (frame, until) for slot, (frame, until) in self._pending.items() if now < until}
        return [frame for frame, _ in self._pending.values()]


def _frames(source: BinaryIO) -> Iterator[bytes]:
    """A frame is four bytes of length, then JSON."""
    while header := source.read(4):
        yield header + source.read(int.from_bytes(header, "big"))


def _send(target: BinaryIO, frames: list[bytes]) -> None:
    target.writelines(frames)
    target.flush()


def relay(from_server: BinaryIO, to_server: BinaryIO, from_worker: BinaryIO, to_worker: BinaryIO) -> None:
    cancels, changed = Cancels(), threading.Condition()

    def downstream() -> None:
        for frame in _frames(from_server):
            with changed:
                cancels.observe(frame, time.monotonic())
                _send(to_worker, [frame])
                changed.notify()

    def upstream() -> None:
        for frame in _frames(from_worker):
            with changed:
                cancels.observe(frame, time.monotonic())
            _send(to_server, [frame])

    def repeat() -> None:
        with changed:
            while True:
                changed.wait(REPEAT_EVERY if cancels.due(time.monotonic()) else None)
                _send(to_worker, cancels.due(time.monotonic()))

    def run_then_exit(work: Callable[[], None]) -> None:
        """Exiting closes both channels. Otherwise the server and the worker wouldn't notice that the other had died."""
        try:
            work()
        finally:
            os._exit(0)

    for work in (downstream, upstream, repeat):
        threading.Thread(target=run_then_exit, args=(work,)).start()


if __name__ == "__main__":
    relay(open(int(sys.argv[1]), "rb"), open(int(sys.argv[2]), "wb"), sys.stdin.buffer, sys.stdout.buffer)  # noqa: SIM115
