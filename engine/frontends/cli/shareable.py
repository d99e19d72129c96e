"""What `spout check` may put in its report, which people paste into bug reports."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...request.bucket_url import as_prefix
from ...request.types import Json
from ...settings import Settings

HIDDEN = "(hidden)"
# Numbers and switches are shown. Text is shown only for these settings and engine arguments, and only if it is a name.
_NAMED = {
    *("model", "revision", "base_model", "speculation", "dtype", "quantization", "tool_parser", "reasoning_parser"),
    *("log", "kv_cache_dtype", "load_format", "attention_backend", "distributed_executor_backend", "performance_mode"),
}
_NAME = re.compile(r"[\w./~@+-]+")
_SECRET_VARIABLE = re.compile("TOKEN$|SECRET|PASSWORD|KEY$|KEY_ID$")
_URL = re.compile(r"\b([a-z][\w+.-]*://)\S+", re.IGNORECASE)
# An error may quote only a part of a value. Shorter matches than these would come up by chance.
_SHORTEST_VALUE, _SHORTEST_PART = 4, 12


class Shareable:
    def __init__(self, settings: Settings) -> None:
        self._private = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        if settings.api_key:
            self._private.append(settings.api_key.get_secret_value())
        with suppress(OSError, ValueError):
            self._private.append(Path(settings.template or "").expanduser().read_text("utf-8"))
        given: Json = settings.model_dump(mode="json", exclude_defaults=True) | {"model": settings.model_name}
        groups = {name: self._shown(given.pop(name)) for name in ("engine_args", "defaults") if name in given}
        self.settings = self._shown(given) | groups
        """The model and the settings that were given, with `HIDDEN` for each value that may be private."""

    def error(self, text: str) -> str:
        """An error's text, without URLs or any part of a hidden value."""
        text = _URL.sub(rf"\1{HIDDEN}", text)
        hidden = [False] * len(text)
        for value in self._private:
            for form in {value, " ".join(value.split()), repr(value)[1:-1], json.dumps(value)[1:-1]}:
                size = max(_SHORTEST_VALUE, min(len(form), _SHORTEST_PART))
                for start in range(len(text) - size + 1):
                    if text[start : start + size] in form:
                        hidden[start : start + size] = [True] * size
        return re.sub("\0+", HIDDEN, "".join("\0" if hide else one for one, hide in zip(text, hidden, strict=True)))

    def _shown(self, values: Json) -> Json:
        shown = {}
        for name, value in values.items():
            is_name = name in _NAMED and isinstance(value, str) and _NAME.fullmatch(value)
            if is_name or isinstance(value, int | float | None):
                shown[name] = value
            else:
                bucket = as_prefix(value) if name in _NAMED and isinstance(value, str) else None
                shown[name] = f"{bucket.scheme}://{HIDDEN}" if bucket else HIDDEN
                self._private += _strings(value)
        return shown


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
