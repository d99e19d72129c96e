"""Our chunks as one of Anthropic's messages, and as the events that build it."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic_core import from_json

from ....request.errors import SpoutError
from ....request.messages import ToolCall
from ....request.outputs import Chunk, Summary
from ....request.types import Json
from ....runtime.stream import join
from ..chat_adapter import Accepted, EventReply
from .errors import error_body

# Some clients drop a thinking block that has no signature. Spout never checks one.
_SIGNATURE = "unsigned"


@dataclass
class _Block:
    """A `text` or `thinking` block that is being written. Its type is also the key of its text."""

    type: str
    pieces: list[str] = field(default_factory=list)

    def to_json(self, signature: str) -> Json:
        block = {"type": self.type, self.type: "".join(self.pieces)}
        return block | {"signature": signature} if self.type == "thinking" else block


class MessageReply(EventReply):
    def __init__(self, call: Accepted) -> None:
        self._call = call
        self._started = False
        self._chunks: list[Chunk] = []
        self._content: list[Json] = []
        self._block: _Block | None = None
        self.response = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self.response |= {"model": call.model, "content": [], "stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        # Clients take the prompt's count from this event, and it isn't known while an adapter is loading.
        if not self._started and (count := self._call.usage.prompt_tokens):
            self._started = True
            usage = {"input_tokens": count, "output_tokens": 0}
            yield {"type": "message_start", "message": self.response | {"usage": usage}}

    def push(self, chunk: Chunk) -> Iterator[Json]:
        yield from self.start()
        self._chunks.append(chunk)
        yield from self._write("thinking", chunk.reasoning)
        yield from self._write("text", chunk.text)
        for call in chunk.tool_calls:
            yield from self._use_tool(call)
        if chunk.summary:
            yield from self._finish(chunk.summary, chunk.stop_reason)

    def fail(self, error: SpoutError) -> Iterator[Json]:
        yield error_body(error)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not text:
            return
        if not self._block or self._block.type != kind:
            yield from self._close()
            self._block = _Block(kind)
            yield self._event("start", content_block=self._block.to_json(""))
        self._block.pieces.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _use_tool(self, call: ToolCall) -> Iterator[Json]:
        if (arguments := _as_object(call.function.arguments)) is None:  # A malformed call stays text.
            yield from self._write("text", call.function.model_dump_json())
            return
        yield from self._close()
        block: Json = {"type": "tool_use", "id": call.id, "name": call.function.name}
        yield self._event("start", content_block=block | {"input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.function.arguments})
        yield self._event("stop")
        self._content.append(block | {"input": arguments})

    def _close(self) -> Iterator[Json]:
        if block := self._block:
            if block.type == "thinking":
                yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
            yield self._event("stop")
            self._content.append(block.to_json(_SIGNATURE))
            self._block = None

    def _finish(self, summary: Summary, stop: str | int | None) -> Iterator[Json]:
        yield from self._close()
        reason = self._stop_reason(summary, stop)
        ending: Json = {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}
        ending |= {"warning": summary.warning} if summary.warning else {}
        ending |= join(self._chunks).token_details()
        usage: Json = {"input_tokens": summary.prompt_tokens, "output_tokens": summary.completion_tokens}
        if summary.reasoning_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": summary.reasoning_tokens}
        self.response = self.response | {"content": self._content, "usage": usage} | ending
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _stop_reason(self, summary: Summary, stop: str | int | None) -> str:
        if any(block["type"] == "tool_use" for block in self._content):
            return "tool_use"
        if summary.finish_reason == "length":
            hit_max_tokens = summary.completion_tokens >= self._call.request.max_new_tokens
            return "max_tokens" if hit_max_tokens else "model_context_window_exceeded"
        return "stop_sequence" if isinstance(stop, str) else "end_turn"

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}


def _as_object(arguments: str) -> Json | None:
    with suppress(ValueError):
        if isinstance(value := from_json(arguments, allow_inf_nan=False), dict):
            return value
    return None
