"""Values as Python source.

Cog's schema generator takes the text between a string's quotes as it stands, and decodes no escape. Replicate's form
then sends that text back. So a default is shown there only if it can be written with no escape.
"""

import json
import re
from typing import Any

_LINE = 100
# Python or an editor would change or refuse these characters in a source file.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff]")
# Replicate's form runs in JavaScript, which would round a larger integer.
_LARGEST_INTEGER = 2**53


def cog_literal(value: Any) -> str | None:
    """Source that Python and Cog both read as `value`, if there is any."""
    if isinstance(value, str):
        return _unescaped(value)
    if isinstance(value, list):
        items = [cog_literal(item) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, dict):
        pairs = [(cog_literal(key), cog_literal(item)) for key, item in value.items()]
        readable = all(key and item for key, item in pairs)
        return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}" if readable else None
    return None if isinstance(value, int) and abs(value) > _LARGEST_INTEGER else repr(value)


def _unescaped(text: str) -> str | None:
    if _NEEDS_ESCAPE.search(text):
        return None
    raw = "r" if "\\" in text else ""
    for quote in ('"', "'"):
        if quote not in text and "\n" not in text and not text.endswith("\\"):
            return f"{raw}{quote}{text}{quote}"
    for quote in ('"""', "'''"):
        if not raw and quote not in text and not text.endswith(quote[0]):  # Cog misreads a raw string in three quotes.
            return f"{quote}{text}{quote}"
    return None


def python_literal(value: Any, indent: str = "") -> str:
    """Source for any JSON value, over several lines where one would be long. Only Python needs to read it."""
    inner = indent + "    "
    if isinstance(value, str):
        lines = re.findall(r".*\n|.+", value)
        if len(lines) < 2 or len(value) < _LINE // 2:
            return _escaped(value)
        return "(\n" + "".join(f"{inner}{_escaped(line)}\n" for line in lines) + f"{indent})"
    if isinstance(value, dict):
        items, brackets = [f"{_escaped(key)}: {python_literal(item, inner)}" for key, item in value.items()], "{}"
    elif isinstance(value, list):
        items, brackets = [python_literal(item, inner) for item in value], "[]"
    else:
        return repr(value)
    if indent and "\n" not in (line := ", ".join(items)) and len(indent + line) < _LINE:
        return brackets[0] + line + brackets[1]
    return f"{brackets[0]}\n" + "".join(f"{inner}{item},\n" for item in items) + indent + brackets[1]


def _escaped(text: str) -> str:
    """Each of JSON's escapes means the same in Python."""
    return _NEEDS_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))
