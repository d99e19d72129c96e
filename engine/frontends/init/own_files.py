"""A project's text files, as their owner's editor saved them."""

from codecs import BOM_UTF8
from pathlib import Path

from ...request.errors import SetupError


def read_text(path: Path) -> str:
    """The text with plain line ends. Bytes that aren't UTF-8, as in a comment, survive `encode_like`."""
    text = path.read_text("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise SetupError(f"{path} has text in UTF-16, as Windows PowerShell writes it. Save it as UTF-8.")
    return text


def encode_like(path: Path, text: str) -> bytes:
    """A file's new content, with the line ends and byte order mark that it has now."""
    old = path.read_bytes()
    if 2 * old.count(b"\r\n") > old.count(b"\n"):
        text = text.replace("\n", "\r\n")
    return text.encode("utf-8-sig" if old.startswith(BOM_UTF8) else "utf-8", "surrogateescape")
