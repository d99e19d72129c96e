"""Text from a file or stdin."""

from typing import TextIO

from ...errors import RequestError
from ...limits import MAX_TEXT_BYTES


def open_input(name: str, field: str) -> TextIO:
    """A file, or stdin for `-`. Bytes that aren't UTF-8 become surrogates, for `check_utf8` to find."""
    try:
        return open(0 if name == "-" else name, encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise RequestError(field, f"can't read {name}: {error.strerror}") from None


def check_utf8(text: str, field: str) -> None:
    if "\0" in text or text.encode(errors="ignore").decode() != text:
        raise RequestError(field, "is not UTF-8 text; save it as UTF-8")


def read_prompt(argument: str | None) -> str | None:
    if argument != "-":
        return argument
    with open_input(argument, "prompt") as stdin:
        prompt = stdin.read(MAX_TEXT_BYTES + 2).removesuffix("\n")
    check_utf8(prompt, "prompt")
    return prompt
