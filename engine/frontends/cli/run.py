"""`spout run`: one answer, or a sweep over `mix_alpha`."""

import json
import secrets
import shutil
import sys
import textwrap
from decimal import Decimal
from itertools import zip_longest
from typing import TextIO

from ...core import Engine
from ...request import MAX_TEXT_BYTES, Chunk, Json, Request, RequestError, Summary
from ...settings import Settings
from ...stream import join

MAX_SWEEP = 64
_MIN_COLUMN = 24
_GUTTER = " | "


def open_input(name: str, field: str) -> TextIO:
    """A file, or stdin for `-`. Bytes that aren't UTF-8 become surrogates, for `check_utf8` to find."""
    try:
        return open(0 if name == "-" else name, encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise RequestError(field, f"can't read {name}: {error.strerror}") from None


def check_utf8(text: str, field: str) -> None:
    if "\0" in text or text.encode(errors="ignore").decode() != text:
        raise RequestError(field, "is not UTF-8 text; save it as UTF-8")


def run(settings: Settings, fields: Json, prompt: str | None, as_json: bool) -> int:
    if prompt == "-":
        with open_input(prompt, "prompt") as stdin:
            prompt = stdin.read(MAX_TEXT_BYTES + 2).removesuffix("\n")
        check_utf8(prompt, "prompt")
    fields = {"prompt": prompt} | fields
    if ":" in fields.get("mix_alpha", ""):
        return _sweep(settings, fields, as_json)
    request = Request(**fields)
    # Compiling and capturing CUDA graphs takes longer than one answer gains from them.
    with Engine(settings, engine_args={"enforce_eager": True} | settings.engine_args) as engine:
        for chunk in engine.stream(request):
            print(json.dumps(chunk.to_json()) if as_json else chunk, end="\n" if as_json else "", flush=True)
        if chunk.summary:
            # The line break goes to stderr, so that stdout holds exactly the answer.
            print(("" if as_json else "\n") + describe(chunk.summary), file=sys.stderr)
    return 0


def describe(summary: Summary) -> str:
    dropped = f", {summary.dropped_messages} old messages dropped" if summary.dropped_messages else ""
    return (
        f"[{summary.finish_reason}: {summary.prompt_tokens} tokens in, {summary.completion_tokens} out, "
        f"first after {summary.time_to_first_token:.2f} s, {summary.tokens_per_second:.1f} tokens/s, "
        f"seed {summary.seed}{dropped}]"
    )


def parse_sweep(text: str) -> list[float]:
    """START:STOP:STEP, with STOP included."""
    try:
        start, stop, step = map(Decimal, text.split(":"))
        steps = (stop - start) / step
        if 0 <= steps < MAX_SWEEP:
            return [float(start + index * step) for index in range(int(steps) + 1)]
    except (ValueError, ArithmeticError):
        pass
    raise RequestError("mix_alpha", f"a sweep is START:STOP:STEP, like -0.4:1.4:0.2, of at most {MAX_SWEEP} values")


def _sweep(settings: Settings, fields: Json, as_json: bool) -> int:
    alphas = parse_sweep(fields["mix_alpha"])
    if fields.get("seed") in (None, "-1"):
        fields["seed"] = secrets.randbelow(2**31)
    requests = [Request(**fields | {"mix_alpha": alpha}) for alpha in alphas]
    # Mixes get a quarter of the slots, and all of these are to run together.
    with Engine(settings, max_concurrency=max(settings.max_concurrency, 4 * len(alphas))) as engine:
        streams = [engine.stream(request) for request in requests]
        answers = {alpha: join(list(stream)) for alpha, stream in zip(alphas, streams, strict=True)}
    if as_json:
        for alpha, answer in answers.items():
            print(json.dumps({"mix_alpha": alpha} | answer.to_json()))
    else:
        print(side_by_side(answers, shutil.get_terminal_size().columns))
    print(f"[{len(alphas)} alphas, seed {fields['seed']}]", file=sys.stderr)
    return 0


def side_by_side(answers: dict[float, Chunk], width: int) -> str:
    """Columns, in as many bands as the width needs."""
    across = max(1, min(len(answers), (width + len(_GUTTER)) // (_MIN_COLUMN + len(_GUTTER))))
    column = (width + len(_GUTTER)) // across - len(_GUTTER)
    columns = [
        [f"alpha {alpha:g}", "-" * column]
        + [line for paragraph in answer.text.splitlines() for line in textwrap.wrap(paragraph, column) or [""]]
        for alpha, answer in answers.items()
    ]
    bands = (zip_longest(*columns[start : start + across], fillvalue="") for start in range(0, len(columns), across))
    return "\n\n".join(
        "\n".join(_GUTTER.join(cell.ljust(column) for cell in row).rstrip() for row in band) for band in bands
    )
