"""Text from a file or stdin."""

import fcntl
import os
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from ...request.errors import RequestError
from ...request.limits import MAX_BODY_BYTES, MAX_TEXT_BYTES, check_body_size, parse_json
from .printer import notify


def open_input(name: str, field: str) -> TextIO:
    """A file, or stdin for `-`. Bytes that aren't UTF-8 become surrogates, for `check_utf8` to find."""
    try:
        # Closing descriptor 0 would let a later file take its place as stdin.
        return open(0 if name == "-" else name, encoding="utf-8-sig", errors="surrogateescape", closefd=name != "-")
    except OSError as error:
        raise RequestError(field, f"can't read {name}: {error.strerror}") from None


def check_utf8(text: str, field: str) -> None:
    if "\0" in text or text.encode(errors="ignore").decode() != text:
        raise RequestError(field, "is not UTF-8 text; save it as UTF-8")


def read_stdin() -> str:
    with open_input("-", "prompt") as stdin:
        prompt = stdin.read(MAX_TEXT_BYTES + 2).removesuffix("\n")
    check_utf8(prompt, "prompt")
    return prompt


def join_stdin(prompt: str) -> str:
    """The prompt, a blank line, and then stdin."""
    if text := read_stdin():
        return f"{prompt}\n\n{text}" if prompt else text
    notify("stdin was empty, so the prompt goes alone.")
    return prompt


def read_json(name: str, field: str) -> Any:
    with open_input(os.path.expanduser(name), field) as file:
        text = file.read(MAX_BODY_BYTES + 1)
    check_body_size(text, field)
    check_utf8(text, field)
    return parse_json(text, field)


@contextmanager
def noting_unread_stdin() -> Iterator[None]:
    """Say so if input was piped in. A slow writer's may arrive only by the end of the block."""
    told = _note_unread_stdin()
    yield
    if not told:
        _note_unread_stdin()


def _note_unread_stdin() -> bool:
    """This takes nothing from stdin and never waits, as the input may be meant for a shell's loop."""
    try:
        unread = sys.stdin is not None and not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:  # It is a device such as /dev/null.
        return False
    if unread:
        notify("stdin was not read. To send it too, put - after the prompt.")
    return unread
