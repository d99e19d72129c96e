"""Anthropic's turns and content blocks -> a chat's messages."""

from ....request.types import Json
from ..objects import JsonObject

_CONTENT = ("text", "image", "document", "search_result")
_BLOCKS = {
    "system": ("text",),
    "user": (*_CONTENT, "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


def read_system(body: JsonObject) -> list[Json]:
    parts = _parts(body, "system", "text")
    return [{"role": "system", "content": parts}] if parts else []


def read_turns(body: JsonObject) -> list[Json]:
    messages: list[Json] = []
    for turn in body.children("messages"):
        role = turn.one_of("role", *_BLOCKS)
        if turn.data.get("content") is None:
            raise turn.error("content", "is missing")
        parts: list[Json] = []
        calls: list[Json] = []
        results: list[Json] = []
        for block in turn.children("content", "text"):
            kind = block.one_of("type", *_BLOCKS[role])
            if kind == "tool_use":
                calls.append(_call(block))
            elif kind == "tool_result":
                results.append(_result(block))
            elif kind in _CONTENT:  # Earlier thinking is not sent to the model again.
                parts += _content(block, kind)
        if role == "assistant":
            _add_answer(messages, parts, calls)
        else:  # Chat templates expect tool results directly after their calls.
            messages += results + ([{"role": role, "content": parts}] if parts or not results else [])
    return messages


def _add_answer(messages: list[Json], parts: list[Json], calls: list[Json]) -> None:
    """This API joins consecutive assistant turns. A turn that holds only thinking is dropped."""
    if not (parts or calls):
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    messages[-1]["content"] += parts
    if calls:
        messages[-1].setdefault("tool_calls", []).extend(calls)


def _call(block: JsonObject) -> Json:
    function = {"name": block.require("name", str), "arguments": block.get("input", dict) or {}}
    return {"id": block.require("id", str), "function": function}


def _result(block: JsonObject) -> Json:
    parts = _parts(block, "content", *_CONTENT)
    if block.get("is_error", bool):  # Chat templates have no flag for this.
        parts.insert(0, _text("Error:"))
    return {"role": "tool", "tool_call_id": block.require("tool_use_id", str), "content": parts}


def _parts(holder: JsonObject, key: str, *kinds: str) -> list[Json]:
    return [part for block in holder.children(key, "text") for part in _content(block, block.one_of("type", *kinds))]


def _content(block: JsonObject, kind: str) -> list[Json]:
    if kind == "text":
        return [_text(block.require("text", str))]
    if kind == "search_result":
        return _headings(block, "title", "source") + _parts(block, "content", "text")
    source = block.child("source")
    if kind == "image":
        return [{"type": "image_url", "image_url": {"url": _image_url(source)}}]
    if source.one_of("type", "text", "content") == "text":  # The other sources are PDFs.
        return [*_headings(block, "title", "context"), _text(source.require("data", str))]
    return _headings(block, "title", "context") + _parts(source, "content", "text", "image")


def _headings(block: JsonObject, *keys: str) -> list[Json]:
    return [_text(text) for key in keys if (text := block.get(key, str))]


def _image_url(source: JsonObject) -> str:
    if source.one_of("type", "base64", "url") == "url":
        return source.require("url", str)
    # An image's format is told by its content, so the caller's `media_type` isn't needed.
    return "data:image/*;base64," + source.require("data", str)


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
