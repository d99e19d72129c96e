"""Keeps an engine busy with a batch's lines, and hands over each one that has finished."""

import signal
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol, TypeVar

from ...request.errors import EngineError, SpoutError
from ...request.fields import Request
from ...request.outputs import Chunk
from ...runtime.stream import Stream, join
from ...settings import Settings
from ..lifecycle import STOP_SIGNALS
from .backlog import Backlog
from .lines import Line
from .served import concurrency

T = TypeVar("T")
# Replicas can be added while no line finishes, so a wait for one ends after this long.
_RESIZE_SECONDS = 0.5


class Streamer(Protocol):
    """All that answering lines takes of an engine."""

    @property
    def settings(self) -> Settings: ...

    def stream(self, request: Request) -> Stream: ...


class Stopped(BaseException):
    """SIGTERM or Ctrl-C has come."""

    def __init__(self, number: int) -> None:
        self.number = number


class StopSignals:
    """Raises `Stopped` only inside `wait` and `check`, so that a signal can't tear a record or drop an answer."""

    def __init__(self) -> None:
        self._received = 0
        self._waiting = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        restore.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def check(self) -> None:
        if self._received:
            raise Stopped(self._received)

    def wait(self, get: Callable[[], T]) -> T:
        self._waiting = True
        try:
            self.check()
            return get()
        finally:
            self._waiting = False

    def _handle(self, number: int, _: object) -> None:
        self._received = number
        signal.signal(number, signal.SIG_DFL)  # A second signal can then end a process that is blocked on stdout.
        if self._waiting:
            self._waiting = False
            raise Stopped(number)


def answer_lines(
    engine: Streamer, model: str, lines: Iterator[Line | None], in_order: bool, signals: StopSignals
) -> Generator[Line, None, None]:
    """Yields each line with its record. After a signal or the engine's death, the finished ones still come first.

    A None among `lines` says that the input has paused, so the lines that wait must not wait for more.
    """
    window, backlog = _Window(engine, model, in_order), Backlog()
    ended = paused = False
    broken: SpoutError | None = None
    try:
        while not ended or window.lines:
            signals.check()
            # In order, finished lines wait in the window behind a long one, so it is wider.
            size = (8 if in_order else 2) * concurrency(engine)
            has_room = window.running < size
            # The last round doesn't count as held back, or the engine would run dry before the next could begin.
            held_back = len(window.lines) - len(backlog) - max(0, backlog.round_size - 1)
            is_gathered = backlog and (ended or paused or backlog.is_full)
            if has_room and held_back < size and is_gathered and not backlog.in_round:
                backlog.sort()
            if has_room and backlog.in_round:
                window.start(backlog.take())
            elif ended or backlog.is_full:
                with suppress(Empty):
                    yield from window.update(signals.wait(lambda: window.updated.get(timeout=_RESIZE_SECONDS)))
            else:
                try:
                    line = signals.wait(lambda: next(lines))
                except (StopIteration, SpoutError) as end:  # The lines before a broken part still get their answers.
                    ended, broken = True, end if isinstance(end, SpoutError) else None
                    continue
                paused = line is None
                if line:
                    window.add(line)
                    backlog.add(line)
            for _ in range(window.updated.qsize()):
                yield from window.update(window.updated.get())
    except (Stopped, EngineError):
        yield from window.drain_finished()
        raise
    finally:
        window.cancel()
    if broken:
        raise broken


class _Window:
    """The lines that have been read and not yet handed over, in input order."""

    def __init__(self, engine: Streamer, model: str, in_order: bool) -> None:
        self._engine = engine
        self._in_order = in_order
        self._model = model
        self.lines: OrderedDict[Line, bool] = OrderedDict()
        """Whether each has finished."""
        self._streams: dict[Line, dict[Stream, list[Chunk]]] = {}
        self.updated: SimpleQueue[Line] = SimpleQueue()

    @property
    def running(self) -> int:
        return len(self._streams)

    def add(self, line: Line) -> None:
        self.lines[line] = False

    def start(self, line: Line) -> None:
        streams = self._streams[line] = {}
        with self._recording_errors(line):
            for request in line.requests:
                stream = self._engine.stream(request)
                streams[stream] = []
                stream.watch(partial(self.updated.put, line))
        if line.record:
            self.updated.put(line)

    def update(self, line: Line) -> Iterator[Line]:
        """Read a line's streams, and yield the lines that are now ready to be written."""
        if line not in self._streams or not self._poll(line):
            return
        if self._in_order:
            while next(iter(self.lines.values()), False):
                yield self.lines.popitem(last=False)[0]
        else:
            del self.lines[line]
            yield line

    def drain_finished(self) -> Iterator[Line]:
        """The finished lines. In order, an unfinished one before them gets an error, so that no record shifts."""
        for line in list(self._streams):
            with suppress(EngineError):
                self._poll(line)
        self.cancel()
        lines = list(self.lines)
        while lines and not self.lines[lines[-1]]:
            lines.pop()
        for line in lines:
            if self._in_order and not line.record:
                line.record = line.form.failed(SpoutError("The batch was stopped before this line had finished."))
            if line.record:
                yield line

    def cancel(self) -> None:
        for streams in self._streams.values():
            for stream in streams:
                stream.cancel()

    def _poll(self, line: Line) -> bool:
        """Whether the line has now finished."""
        if not line.record:
            self._read_streams(line)
        if line.record:
            del self._streams[line]
            self.lines[line] = True
        return self.lines[line]

    def _read_streams(self, line: Line) -> None:
        with self._recording_errors(line):
            answers = []
            for stream, chunks in self._streams[line].items():
                if not (chunks and chunks[-1].summary) and (chunk := stream.poll()):
                    chunks.append(chunk)
                if chunks and chunks[-1].summary:
                    answers.append(chunks)
            if len(answers) == len(line.requests):
                line.record = line.form.answered(line.requests, list(map(join, answers)), self._model)

    @contextmanager
    def _recording_errors(self, line: Line) -> Iterator[None]:
        """A dead engine is no fault of the line, and ends the batch."""
        try:
            yield
        except EngineError:
            raise
        except SpoutError as error:
            line.record = line.form.failed(error)
            for stream in self._streams[line]:
                stream.cancel()
