"""Keeps callers' text from becoming control tokens.

A marker inside `<|im_end|>` stops the tokenizer from seeing that token. The tokenizer looks for
control tokens before it normalises, so a normaliser that deletes the marker leaves plain text.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

_MARKER = f"spout{secrets.token_hex(8)}"


def unmark(text: str) -> str:
    return text.replace(_MARKER, "")


class DeletionGuard:
    """For a template that deletes words, as SmolLM3's does `/think`. `<|im_/thinkend|>` would become a token."""

    def __init__(self, template_source: str, controls: Collection[str]) -> None:
        deletions = re.findall(r"""replace\(\s*(["'])([^"'\\]+)\1\s*,\s*(?:""|'')\s*\)""", template_source)
        self.words = [word for _, word in deletions]
        self._controls = re.compile("|".join(map(re.escape, controls if self.words else ())) or "(?!)")

    def protect(self, text: str) -> str:
        """Leave a marker where each word is, if deleting them would make a control token of escaped text."""
        shortened = text
        for word in self.words:
            shortened = shortened.replace(word, "")
            if len(shortened) < len(text) and self._count(shortened) - self._count(text):
                return re.sub("|".join(map(re.escape, self.words)), rf"{_MARKER}\g<0>", text)
        return text

    def _count(self, text: str) -> Counter[str]:
        return Counter(self._controls.findall(text))


class Escaper:
    def __init__(self, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        self._tokenizer = tokenizer
        controls = [control for control in controls if len(control) > 1]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._beginnings = tuple({control[:end] for control in controls for end in range(1, len(control))})

    def escape(self, value: Any) -> Any:
        """Mark the control tokens in a string, or in every string of a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._controls.sub(lambda control: control[0][0] + _MARKER + control[0][1:], value)
        # Whatever comes next could finish a control token that this text begins, also once the template has trimmed it.
        trimmed = text.rstrip()
        if trimmed.endswith(self._beginnings):
            return trimmed + _MARKER + text[len(trimmed) :]
        return text + _MARKER if text.endswith(self._beginnings) else text

    def encode(self, text: str) -> list[int]:
        tokenizer = self._unmarking_tokenizer if _MARKER in text else self._tokenizer
        # Unlike `encode`, the batch call releases the GIL, so a huge prompt doesn't freeze other streams.
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    @cached_property
    def _unmarking_tokenizer(self) -> Tokenizer:
        spec = json.loads(self._tokenizer.to_str())
        delete = {"type": "Replace", "pattern": {"String": _MARKER}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [delete, *filter(None, [spec["normalizer"]])]}
        for token in spec["added_tokens"]:
            if self._controls.fullmatch(token["content"]):
                token["normalized"] = False
        return Tokenizer.from_str(json.dumps(spec))
