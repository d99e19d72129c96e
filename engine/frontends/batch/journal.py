"""A batch's journal: each record is appended as it finishes, and the output is made from it.

Later releases must open this format. docs/terminal.md describes it.
"""

import errno
import fcntl
import hashlib
import json
import os
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from ...request.errors import RequestError, SpoutError
from ...request.types import Json
from .lines import say
from .rows import Row

VERSION = 1
_HEADER = {"format": "spout-batch", "version": VERSION}
# A write survives a killed process without fsync. Only a power cut needs it, and it is too slow for every record.
_SYNC_SECONDS = 1.0


@contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Turns an `OSError`, such as a full disk, into a one-line error."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SpoutError(f"Can't write {what}: {error.strerror}. {advice}".strip()) from None


class Journal:
    """The journal of one output file, locked while it is open. In memory it takes 9 bytes for a line."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = output.with_name(f"{output.name}.journal")
        self._run: Json = {}
        self._outputs: set[str] = set()
        # By line number: where its newest entry begins, or 0, and whether that is an answer.
        self._offsets = array("q")
        self._answered = bytearray()
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        if not os.path.exists(self.path):
            self._check_output()
        with writing(self.path):
            self._file = open(self.path, "a+b", buffering=0)
        try:
            # Closing a second descriptor of the file would release the lock.
            with writing(self.path), open(self._file.fileno(), "rb", closefd=False) as reader:
                self._lock()
                self._load(reader)
                self._check_output()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            os.fsync(self._file.fileno())
        self._file.close()

    @property
    def answers(self) -> int:
        return self._answered.count(1)

    def has_answer(self, line: int) -> bool:
        return line < len(self._answered) and bool(self._answered[line])

    def begin(self, rows: Iterable[Row], options: Json) -> None:
        """Refuse to go on if the stored answers are not those of these rows and options."""
        before = self._run.get("options", options)
        changed = sorted(name for name in {*before, *options} if before.get(name) != options.get(name))
        if changed and self.answers:
            name = changed[0]
            old, new = (json.dumps(side[name])[:80] if name in side else "unset" for side in (before, options))
            raise RequestError(name, f"is {new}, but was {old} for the answers so far. {self._mismatch_advice}")
        whole, unmatched = hashlib.sha256(), self._answered.copy()
        for row in rows:
            whole.update(f"{row.line} {row.digest}\n".encode())
            if self.has_answer(row.line) and self._entry(row):
                unmatched[row.line] = 0
        if (line := unmatched.find(1)) >= 0:
            raise RequestError("batch", f"line {line} has changed since it was answered. {self._mismatch_advice}")
        run = {"input": whole.hexdigest(), "options": options}
        if self.answers and self._run.get("input") != run["input"]:
            say("The input has changed, but only in lines that have no answer yet.")
        if run != self._run:
            self._append(run)

    def add(self, row: Row, record: Json) -> None:
        entry = {"line": row.line, "digest": row.digest, "result": record}
        self._index(entry, self._append(entry))

    def write_output(self, rows: Iterable[Row]) -> None:
        """The output appears whole or not at all."""
        temporary, digest = self.output.with_name(f".{self.output.name}.draft"), hashlib.sha256()
        try:
            with writing(self.output, self._resume_advice):
                with open(temporary, "wb") as file:
                    if self.output.exists():
                        os.fchmod(file.fileno(), self.output.stat().st_mode)
                    for data in self._results(rows):
                        digest.update(data)
                        file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                self._check_output()
                # The digest is stored before the rename, or a run killed between the two would refuse its own output.
                if digest.hexdigest() not in self._outputs:
                    self._append({"output": digest.hexdigest()})
                os.fsync(self._file.fileno())
                os.replace(temporary, self.output)
        finally:
            with suppress(OSError):
                temporary.unlink()

    @property
    def _mismatch_advice(self) -> str:
        return f"Change it back, choose another --output, or delete {self.path} and any output to start again."

    @property
    def _resume_advice(self) -> str:
        return f"The answers so far are in {self.path}, and the same command goes on from there."

    def _results(self, rows: Iterable[Row]) -> Iterator[bytes]:
        answers = 0
        for row in rows:
            if not (entry := self._entry(row)):
                raise RequestError("batch", f"line {row.line} changed while the batch ran. Run the command again.")
            answers += self.has_answer(row.line)
            yield _encode(entry["result"])
        if answers != self.answers:
            raise RequestError("batch", f"lost lines while it ran. {self._mismatch_advice}")

    def _entry(self, row: Row) -> Json | None:
        """The newest entry for this row's line, if it was made for the same content."""
        if row.line >= len(self._offsets) or not self._offsets[row.line]:
            return None
        entry: Json = json.loads(_read_line(self._file.fileno(), self._offsets[row.line]))
        return entry if entry["digest"] == row.digest else None

    def _lock(self) -> None:
        # vLLM's forked core would inherit a lock from flock, and keep it for a while after this process is killed.
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise RequestError("output", f"another batch is writing {self.output} right now") from None
            say(f"Can't lock {self.path}: {error.strerror}. Don't start a second batch with this output.")

    def _load(self, reader: BinaryIO) -> None:
        reader.seek(0)
        first = reader.readline(4096)
        if not first.endswith(b"\n") and _encode(_HEADER).startswith(first):
            self._file.truncate(0)
            self._append(_HEADER)
            return
        header = _decode(first)
        if header.get("format") != _HEADER["format"]:
            raise RequestError("output", f"{self.path} is not a batch's journal; move it, or choose another --output")
        if header.get("version") != VERSION:
            raise RequestError("output", f"{self.path} has version {header.get('version')}; it needs a newer Spout")
        offset, damaged = len(first), 0
        for data in reader:
            if not data.endswith(b"\n"):  # The last write was cut short.
                self._file.truncate(offset)
                break
            entry = _decode(data)
            if _is_result(entry):
                self._index(entry, offset)
            elif isinstance(entry.get("options"), dict):
                self._run = entry
            elif isinstance(entry.get("output"), str):
                self._outputs.add(entry["output"])
            else:
                damaged += 1
            offset += len(data)
        if damaged:
            say(f"Skipping {damaged} damaged entries of {self.path}. A line that has no other answer is run again.")

    def _index(self, entry: Json, offset: int) -> None:
        line = entry["line"]
        if (missing := line + 1 - len(self._offsets)) > 0:
            self._offsets.frombytes(bytes(missing * self._offsets.itemsize))
            self._answered.extend(bytes(missing))
        self._offsets[line], self._answered[line] = offset, not entry["result"].get("error")

    def _append(self, entry: Json) -> int:
        """Returns where the entry begins."""
        data = _encode(entry)
        with writing(self.path, self._resume_advice):
            offset = self._file.seek(0, os.SEEK_END)
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        return offset

    def _check_output(self) -> None:
        """Only an empty file, or one that this journal wrote, may be replaced."""
        if not os.path.exists(self.output):
            return
        if not self.output.is_file():
            raise RequestError("output", f"{self.output} is not a regular file")
        if self.output.stat().st_size and not (self._outputs and _sha256(self.output) in self._outputs):
            raise RequestError(
                "output", f"{self.output} already exists, and is not as this batch left it; move it, or choose another"
            )


def _encode(entry: Json) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _decode(data: bytes) -> Json:
    """Empty if the entry is damaged."""
    with suppress(ValueError, RecursionError):
        if isinstance(entry := json.loads(data), dict):
            return entry
    return {}


def _is_result(entry: Json) -> bool:
    line = entry.get("line")
    return isinstance(line, int) and 0 < line < 2**31 and "digest" in entry and isinstance(entry.get("result"), dict)


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_line(descriptor: int, offset: int) -> bytes:
    """This keeps no buffer, which appending and truncating would make stale."""
    data = bytearray()
    while block := os.pread(descriptor, max(4096, len(data)), offset + len(data)):
        head, newline, _ = block.partition(b"\n")
        data += head
        if newline:
            break
    return bytes(data)
