"""The hand-over of one answer from the engine's thread to its reader, plain or async."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Self

from .request import Chunk

# Past this many characters the pace slackens, up to tenfold: Cog's webhooks resend all output with each chunk.
_BRISK_CHARACTERS = 4096


class Stream:
    """An answer under way. Iterate with `for` or `async for`; leaving the loop early cancels it.

    Unread text merges into one chunk, so a slow reader holds up nobody and costs only its own text.
    """

    def __init__(self, interval: float = 0.0) -> None:
        self.started = False
        """True once the request has been accepted and is with the model."""
        self._interval = interval
        self._lock = threading.Lock()
        self._unread: list[str] = []
        self._end: Chunk | BaseException | None = None
        self._wake: Callable[[], object] = lambda: None
        self._abort: Callable[[], object] = lambda: None
        self._written = 0
        self._quiet_until = 0.0
        self._announcing = False

    def __iter__(self) -> Generator[Chunk, None, None]:
        signal = threading.Lock()  # It wakes a thread for a fraction of what an Event costs.

        def wake() -> None:
            with suppress(RuntimeError):  # The reader has yet to take the last wake-up.
                signal.release()

        self.watch(wake)
        with self:
            while True:
                signal.acquire()
                if chunk := self.poll():
                    yield chunk
                    if chunk.summary:
                        return

    async def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        signal = self._async_signal()
        with self:
            while True:
                await signal.wait()
                signal.clear()
                if chunk := self.poll():
                    yield chunk
                    if chunk.summary:
                        return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Stop generating, from any thread. A reader gets `concurrent.futures.CancelledError`."""
        self.fail(CancelledError())

    async def accepted(self) -> None:
        """Wait until the request is with the model, or raise the error that kept it out."""
        signal = self._async_signal()
        try:
            while not self.started and self._end is None:
                await signal.wait()
                signal.clear()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if not self.started and isinstance(self._end, BaseException):
            raise self._end

    def poll(self) -> Chunk | None:
        """What is unread, without waiting. An error is raised once the text before it has been read."""
        with self._lock:
            text, end = "".join(self._unread), self._end
            self._unread.clear()
        if isinstance(end, Chunk):
            return replace(end, text=text + end.text)
        if end is None:
            return Chunk(text) if text else None
        if not text:
            raise end
        self._wake()
        return Chunk(text)

    def watch(self, wake: Callable[[], object]) -> None:
        """Have `wake` called, from any thread, whenever `poll` may have something new."""
        self._wake = wake
        wake()

    def _async_signal(self) -> asyncio.Event:
        signal, loop, thread = asyncio.Event(), asyncio.get_running_loop(), threading.get_ident()

        def wake() -> None:
            if threading.get_ident() == thread:
                signal.set()
            else:
                with suppress(RuntimeError):  # The reader's loop has closed.
                    loop.call_soon_threadsafe(signal.set)

        self.watch(wake)
        return signal

    # The rest is the engine's side.

    def bind(self, abort: Callable[[], object]) -> None:
        self._abort = abort

    def start(self) -> None:
        self.started = True
        self._wake()

    def write(self, text: str) -> None:
        if not text:
            return
        with self._lock:
            if self._end is not None:
                return
            self._unread.append(text)
        self._written += len(text)
        if self._announcing:
            return
        if (wait := self._quiet_until - time.monotonic()) > 0:
            self._announcing = True
            asyncio.get_running_loop().call_later(wait, self._announce)
        else:
            self._announce()

    def finish(self, end: Chunk | BaseException) -> bool:
        """End the stream, unless it has already ended."""
        with self._lock:
            if self._end is not None:
                return False
            self._end = end
        self._wake()
        return True

    def fail(self, error: BaseException) -> None:
        if self.finish(error):
            self._abort()

    def _announce(self) -> None:
        slack = min(10.0, max(1.0, self._written / _BRISK_CHARACTERS))
        self._quiet_until, self._announcing = time.monotonic() + self._interval * slack, False
        self._wake()


def join(chunks: list[Chunk]) -> Chunk:
    """A finished stream as one chunk."""
    return replace(chunks[-1], text="".join(chunk.text for chunk in chunks))


async def ajoin(stream: Stream) -> Chunk:
    return join([chunk async for chunk in stream])
