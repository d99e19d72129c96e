"""`spout run --batch`: a JSON Lines file in, a record for each line out, in the same order."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm

from ...core import Engine
from ...errors import EngineError, RequestError, SpoutError
from ...limits import MAX_BODY_BYTES, Json, check_body_size, parse_json
from ...request import Request, with_defaults
from ...settings import Settings
from ...stream import Stream, join
from .reading import check_utf8, open_input


def run_batch(settings: Settings, defaults: Json, name: str) -> int:
    """Flags are defaults for every line. The exit status is 1 if any line failed."""
    # This checks the flags, with stand-ins for what the lines will give.
    Request(**{"prompt": "-", "mix_prompt": "-" if "mix_alpha" in defaults else None} | defaults)
    with open_input(name, "batch") as file:
        total = None
        if file.seekable():
            start = file.tell()
            total = sum(1 for _ in _lines(file))
            if not total:
                raise RequestError("batch", f"{name} is empty")
            file.seek(start)
        failed = 0
        with Engine(settings) as engine, tqdm(total=total, unit=" requests") as progress:
            for record in records(engine, file, defaults):
                print(json.dumps(record), flush=True)
                failed += "error" in record
                progress.update()
    if failed:
        print(f"spout: {failed} of {progress.n} lines failed; their records say why", file=sys.stderr)
    return 1 if failed else 0


def records(engine: Engine, file: TextIO, defaults: Json) -> Iterator[Json]:
    """Reads only a window of lines ahead of the oldest unfinished one, so memory stays flat."""
    window: deque[tuple[Json, Stream | None]] = deque()
    for number, line in _lines(file):
        record: Json = {"line": number}
        try:
            fields = _parse(line)
            if "id" in fields:
                record["id"] = fields.pop("id")
            window.append((record, engine.stream(with_defaults(fields, defaults))))
        except RequestError as error:
            window.append((record | {"error": str(error)}, None))
        if len(window) >= 8 * engine.settings.max_concurrency:
            yield _complete(*window.popleft())
    while window:
        yield _complete(*window.popleft())


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank, with their numbers. Of a line past the limit, only enough to tell."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_BODY_BYTES)
        if line.strip():
            yield number, line


def _parse(line: str) -> Json:
    check_body_size(line, "line")
    check_utf8(line, "line")
    # Files that were joined together have a byte-order mark where each began.
    line = line.strip().removeprefix("\ufeff").lstrip()
    if not (line.startswith("{") and len(line) > 1):
        raise RequestError("line", 'should be one whole JSON object, like {"prompt": "Hello"}')
    return dict(parse_json(line, "line"))


def _complete(record: Json, stream: Stream | None) -> Json:
    try:
        return record | join(list(stream)).to_json() if stream else record
    except EngineError:
        raise
    except SpoutError as error:
        return record | {"error": str(error)}
