"""`spout run --batch`: JSON Lines or CSV in, and a record for each line out, in the same order."""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import TextIO
from urllib.parse import urlsplit

from tqdm import tqdm

from ...request.errors import EngineError, RequestError
from ...request.types import Json
from ...settings import Settings
from ..terminal.reading import open_input
from .journal import Journal, writing
from .lines import Line, LineReader, say
from .rows import Row, read_rows
from .runner import Stopped, StopSignals, Streamer, answer_lines

_OpenEngine = Callable[[Settings], AbstractContextManager[Streamer]]
# The settings that decide the answers. The others may change between runs, as after running out of memory.
_MODEL_SETTINGS = {"dtype", "quantization", "template", "tool_parser", "reasoning_parser", "base_model", "loras"}


def run_batch(open_engine: _OpenEngine, settings: Settings, defaults: Json, name: str, output: str | None) -> int:
    """Flags are defaults for every line. The exit status is 1 if any line failed, or 128 plus a stopping signal."""
    reader = LineReader(settings, defaults)
    with open_input(name, "batch") as file:
        try:
            if output is None or output == "-":
                failed, total = _Batch(open_engine, settings, reader, file, name).to_stdout()
            else:
                path = _output_path(output, file)
                with _rereadable(file, path.parent) as copy:
                    batch = _Batch(open_engine, settings, reader, copy, name)
                    with Journal(path) as journal:
                        failed, total = batch.to_journal(journal)
        except Stopped as stop:
            say(f"Stopped by {signal.Signals(stop.number).name}.")
            return 128 + stop.number
    if failed:
        say(f"{failed} of {total} lines failed; their records say why")
    return 1 if failed else 0


class _Batch:
    """One run over an input. `to_stdout` and `to_journal` return the counts of failed lines and of all lines."""

    def __init__(
        self, open_engine: _OpenEngine, settings: Settings, reader: LineReader, file: TextIO, name: str
    ) -> None:
        self._open_engine = open_engine
        self._settings, self._reader, self._file, self._name = settings, reader, file, name
        self._start = file.tell() if file.seekable() else None
        self._total = None if self._start is None else sum(1 for _ in self._rows())
        if self._total == 0:
            raise RequestError("batch", f"{name} is empty")

    def to_stdout(self) -> tuple[int, int]:
        def write(_: Row, record: Json) -> None:
            with writing("the results", "With --output, a batch can go on where it stopped."):
                print(json.dumps(record), flush=True)

        return self._run(self._rows, write, in_order=True)

    def to_journal(self, journal: Journal) -> tuple[int, int]:
        def pending() -> Iterator[Row]:
            return (row for row in self._rows() if not journal.has_answer(row.line))

        journal.begin(self._rows(), _options(self._settings, self._reader))
        if journal.answers:
            say(f"{journal.answers} of {self._total} lines already have an answer in {journal.path}.")
        try:
            counts = self._run(pending, journal.add, in_order=False, done=journal.answers)
        except (Stopped, EngineError):
            say(f"{journal.answers} of {self._total} answers are in {journal.path}. The same command goes on.")
            raise
        journal.write_output(self._rows())
        return counts

    def _rows(self) -> Iterator[Row]:
        if self._start is not None:
            self._file.seek(self._start)
        return read_rows(self._file, self._name, needs_content=not self._reader.content)

    def _run(
        self, rows: Callable[[], Iterator[Row]], write: Callable[[Row, Json], None], in_order: bool, done: int = 0
    ) -> tuple[int, int]:
        read, failed = self._reader.read, 0
        with ExitStack() as stack:
            # A model takes long to load, so first see that some line needs it. A pipe can't be read twice.
            needs_model = self._start is None or any(read(row).requests for row in rows())
            lines: Iterator[Line] = map(read, rows())
            if needs_model:
                engine = stack.enter_context(self._open_engine(self._settings))
                signals = StopSignals()
                stack.enter_context(signals.caught())  # Only now, so that vLLM's forked core doesn't inherit them.
                lines = stack.enter_context(closing(answer_lines(engine, lines, in_order, signals)))
            interval = 0.1 if sys.stderr.isatty() else 10  # In a log file, frequent redraws would pile up.
            # Answers finish in bursts, so tqdm's smoothed rate would make the estimated time jump.
            bar = tqdm(total=self._total, initial=done, unit=" requests", mininterval=interval, smoothing=0)
            with bar:
                for line in lines:
                    if line.record:
                        write(line.row, line.record)
                        failed += bool(line.record.get("error"))
                        done += 1
                        bar.update()
        return failed, done


def _output_path(output: str, file: TextIO) -> Path:
    if not os.path.basename(output) or (os.path.exists(output) and not os.path.isfile(output)):
        raise RequestError("output", f"{output!r} should name a regular file; leave --output out to write to stdout")
    if os.path.exists(output) and os.path.samestat(os.stat(output), os.fstat(file.fileno())):
        raise RequestError("output", f"{output} is the batch's input; choose another file")
    return Path(os.path.realpath(output) if os.path.islink(output) else output)


@contextmanager
def _rereadable(file: TextIO, folder: Path) -> Iterator[TextIO]:
    """A pipe is copied first, as all of it is checked against the journal before any line runs."""
    if file.seekable():
        yield file
        return
    with ExitStack() as stack:
        with writing(f"a copy of the input in {folder}"):
            # Unbuffered, since a buffer that didn't fit on the disk would fail again as it closes.
            raw = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
            with open(raw.fileno(), "w", encoding="utf-8", errors="surrogateescape", closefd=False) as copy:
                shutil.copyfileobj(file, copy)
        raw.seek(0)
        yield stack.enter_context(open(raw.fileno(), encoding="utf-8", errors="surrogateescape", closefd=False))


def _options(settings: Settings, reader: LineReader) -> Json:
    """What a journal's answers depend on. What is unset is left out, so that a later release can add to these."""
    if settings.url:
        model: Json = {"url": urlsplit(settings.url).netloc.rpartition("@")[2] or settings.url}
    else:
        model = {"model": settings.model_name, "revision": settings.model_revision}
        model |= settings.model_dump(include=_MODEL_SETTINGS)
    options = {name: value for name, value in model.items() if value} | reader.defaults | reader.content
    return dict(json.loads(json.dumps(options, default=str)))
