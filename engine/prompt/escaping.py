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

from .encoder import Encoder

_MARKER = f"spout{secrets.token_hex(8)}"


def unmark(text: str) -> str:
    return text.replace(_MARKER, "")


class DeletionGuard:
    """Stops a template that deletes words from joining a caller's text into a control token.

    SmolLM3's template deletes `/think`, so `<|im_/thinkend|>` would otherwise become `<|im_end|>`.
    """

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


class TextEscaper:
    def __init__(self, controls: Collection[str]) -> None:
        controls = [control for control in controls if len(control) > 1]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._beginnings = {control[:end] for control in controls for end in range(1, len(control))}
        self._longest = max(map(len, self._beginnings), default=0)

    def escape(self, value: Any) -> Any:
        """Mark the control tokens in a string, or in every string of a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.escape_end(self._controls.sub(lambda control: control[0][0] + _MARKER + control[0][1:], value))

    def escape_end(self, text: str) -> str:
        """Mark the end of a text that ends with the start of a control token, or the next text could complete it.

        Trailing whitespace is no protection, because a template may trim it.
        """
        trimmed = text.rstrip()
        if self._begins_control(trimmed):
            return trimmed + _MARKER + text[len(trimmed) :]
        return text + _MARKER if trimmed != text and self._begins_control(text) else text

    def _begins_control(self, text: str) -> bool:
        end = text[len(text) - min(len(text), self._longest) :]
        # This is a fast path for long chats. Few strings have a control token's first character near their end.
        if self._beginnings.isdisjoint(end):
            return False
        return any(end[start:] in self._beginnings for start in range(len(end)))


class ThinkingGuard:
    """An earlier answer's thinking tags are left unescaped, so that the template can find them and cut there."""

    def __init__(self, tags: Collection[str], controls: Collection[str]) -> None:
        self._pattern = re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")
        self._tags, self._controls = TextEscaper(tags), TextEscaper(controls)

    def protect(self, answer: str) -> str:
        """Gemma 4's template cuts the thinking out, so `<|im_<think></think>end|>` would become a control token."""
        pieces = self._pattern.split(answer)
        pieces[:-1:2] = map(self._controls.escape_end, pieces[:-1:2])
        return "".join(pieces)

    def escape(self, value: Any) -> Any:
        """Escape the tags outside an answer's content, such as in a tool call's arguments, where they are only text."""
        return self._tags.escape(value)


class Escaper(TextEscaper):
    def __init__(self, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        super().__init__(controls)
        self._tokenizer, self._control_texts = tokenizer, controls

    def encode(self, text: str) -> list[int]:
        return self.encoder_for(text).encode(text)

    def encoder_for(self, text: str) -> Encoder:
        return self._unmarking_encoder if _MARKER in text else self._plain_encoder

    @cached_property
    def _plain_encoder(self) -> Encoder:
        return Encoder(self._tokenizer, self._control_texts)

    @cached_property
    def _unmarking_encoder(self) -> Encoder:
        spec = json.loads(self._tokenizer.to_str())
        delete = {"type": "Replace", "pattern": {"String": _MARKER}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [delete, *filter(None, [spec["normalizer"]])]}
        for token in spec["added_tokens"]:
            if self._controls.fullmatch(token["content"]):
                token["normalized"] = False
        return Encoder(Tokenizer.from_str(json.dumps(spec)), self._control_texts)
