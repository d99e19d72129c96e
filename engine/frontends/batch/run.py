"""`spout run --batch`: a data file in, and a record for each row out, in the same order."""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, cast
from urllib.parse import urlsplit

from tqdm import tqdm

from ...request.defaults import JSON_FIELDS
from ...request.errors import EngineError, RequestError, SpoutError
from ...request.types import Json
from ...settings import Settings
from ..data.exact_json import dump_exact
from ..data.rows import Row
from ..terminal.reading import open_input
from .endings import is_cut
from .journal import Journal, writing
from .lines import Line, LineReader, say
from .outputs import Encoder, encoder_for
from .pipe import Pipe
from .resume import check_identity, resume
from .runner import Stopped, StopSignals, Streamer, answer_lines
from .served import from_engine

if TYPE_CHECKING:
    from ..remote.engine import RemoteEngine

_OpenEngine = Callable[[Settings], AbstractContextManager[Streamer]]
# The settings that decide the answers. The others may change between runs, as after running out of memory.
_MODEL_SETTINGS = {"dtype", "quantization", "template", "tool_parser", "reasoning_parser", "base_model", "loras"}
# These flags can come from files, which may be more private than the input.
_FILE_FLAGS = frozenset([*JSON_FIELDS, "images"])


@dataclass
class _Tally:
    lines: int = 0
    failed: int = 0
    cut: int = 0


def run_batch(open_engine: _OpenEngine, settings: Settings, defaults: Json, name: str, output: str | None) -> int:
    """Flags are defaults for every line. The exit status is 1 if any line failed, or 128 plus a stopping signal."""
    reader = LineReader(settings, defaults)
    with open_input(name, "batch") as file:
        try:
            if output is None or output == "-":
                tally = _Batch(open_engine, settings, reader, file, name).to_stdout()
            else:
                path = _output_path(output, file)
                source = Path(f"/proc/self/fd/{file.fileno()}").resolve() if _FILE_FLAGS.isdisjoint(defaults) else None
                with _rereadable(file, path.parent) as copy:
                    batch = _Batch(open_engine, settings, reader, copy, name)
                    with Journal(path) as journal:
                        tally = batch.to_journal(journal, encoder_for(output), source)
        except Stopped as stop:
            say(f"Stopped by {signal.Signals(stop.number).name}.")
            return 128 + stop.number
    if tally.cut:
        say(f"{tally.cut} of {tally.lines} answers were cut short by max_tokens or the context.")
    if tally.failed:
        say(f"{tally.failed} of {tally.lines} lines failed; their records say why")
    return 1 if tally.failed else 0


class _Batch:
    """One run over an input."""

    def __init__(
        self, open_engine: _OpenEngine, settings: Settings, reader: LineReader, file: TextIO, name: str
    ) -> None:
        self._open_engine = open_engine
        self._settings, self._reader, self._file, self._name = settings, reader, file, name
        self._start = file.tell() if file.seekable() else None
        self._pipe = None if file.seekable() else Pipe(file)
        self._total = None if self._start is None else sum(1 for _ in self._rows())
        if self._total == 0:
            raise RequestError("batch", f"{name} is empty")

    def to_stdout(self) -> _Tally:
        def write(_: Row, record: Json) -> None:
            with writing("the results", "With --output, a batch can go on where it stopped."):
                print(dump_exact(record), flush=True)

        return self._run(self._rows, write)

    def to_journal(self, journal: Journal, encode: Encoder, source: Path | None) -> _Tally:
        """The output gets no readers that `source` lacks. Without one, it is private."""

        def pending() -> Iterator[Row]:
            return (row for row in self._rows() if not journal.has_answer(row.line))

        resume(journal, self._rows, self._reader, _options(self._settings, self._reader))
        if journal.answers:
            say(f"{journal.answers} of {self._total} lines already have an answer in {journal.path}.")
        try:
            tally = self._run(pending, journal.add, journal)
        except (Stopped, EngineError):
            say(f"{journal.answers} of {self._total} answers are in {journal.path}. The same command goes on.")
            raise
        tally.cut = journal.write_output(self._rows, encode, source)
        return tally

    def _rows(self) -> Iterator[Row]:
        if self._start is not None:
            self._file.seek(self._start)
        return self._reader.rows(self._pipe.file if self._pipe else self._file, self._name)

    def _run(
        self, rows: Callable[[], Iterator[Row]], write: Callable[[Row, Json], None], journal: Journal | None = None
    ) -> _Tally:
        read, tally = self._reader.read, _Tally(lines=journal.answers if journal else 0)
        with ExitStack() as stack:
            # A model takes long to load, so first see that some line needs it. A pipe can't be read twice.
            needs_model = self._start is None or any(read(row).requests for row in rows())
            lines: Iterator[Line] = map(read, rows())
            if needs_model:
                engine = stack.enter_context(self._open_engine(self._settings))
                self._reader.use(served := from_engine(engine))
                if journal:
                    check_identity(journal, served.identity)
                if self._settings.url:
                    cast("RemoteEngine", engine).begin_batch(served.identity)
                arriving = stack.enter_context(closing(self._pipe.arriving(rows()))) if self._pipe else rows()
                unanswered = (read(row) if row else None for row in arriving)
                signals = StopSignals()
                stack.enter_context(signals.caught())  # Only now, so that vLLM's forked core doesn't inherit them.
                lines = answer_lines(engine, served.name, unanswered, not journal, signals)
                stack.enter_context(closing(lines))
            elif journal and "identity" in journal.run and (identity := self._identity_without_loading()):
                check_identity(journal, identity)
            interval = 0.1 if sys.stderr.isatty() else 10  # In a log file, frequent redraws would pile up.
            # Answers finish in bursts, so tqdm's smoothed rate would make the estimated time jump.
            bar = tqdm(total=self._total, initial=tally.lines, unit=" requests", mininterval=interval, smoothing=0)
            with bar:
                for line in lines:
                    if line.record:
                        write(line.row, line.record)
                        tally.lines += 1
                        tally.failed += bool(line.record.get("error"))
                        tally.cut += is_cut(line.record)
                        bar.update()
        return tally

    def _identity_without_loading(self) -> dict[str, str] | None:
        """Someone who runs a finished batch on new weights must not take the old answers for theirs."""
        with suppress(SpoutError):  # The output can still be written if the model or the server has gone.
            if self._settings.url:
                with self._open_engine(self._settings) as engine:
                    return from_engine(engine).identity
            from ...weights.fetch import prepare
            from ...weights.identity import identify

            return identify(self._settings, prepare(self._settings, cached_only=True))
        return None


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
            with open(raw.fileno(), "wb", closefd=False) as copy:
                shutil.copyfileobj(file.buffer, copy)
        raw.seek(0)
        yield stack.enter_context(open(raw.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False))


def _options(settings: Settings, reader: LineReader) -> Json:
    """What a journal's answers depend on. What is unset is left out, so that a later release can add to these."""
    if settings.url:
        model: Json = {"url": urlsplit(settings.url).netloc.rpartition("@")[2] or settings.url}
    else:
        model = {"model": settings.model_name, "revision": settings.model_revision}
        model |= settings.model_dump(include=_MODEL_SETTINGS)
    options = {name: value for name, value in model.items() if value} | reader.defaults | reader.content
    return dict(json.loads(json.dumps(options, default=str)))
