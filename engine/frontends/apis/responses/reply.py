"""Our chunks as a response, and as the events that build it."""

import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import TypeVar

from ....request.errors import SpoutError
from ....request.outputs import Chunk, Summary, TokenLogprob
from ....request.types import Json
from ....runtime.stream import join
from ..chat_adapter import Accepted, EventReply
from ..errors import error_body
from .echo import echoed_settings, wants_summary
from .items import FunctionCall, Item, Message, Reasoning, ReasoningSummary, new_id

ItemT = TypeVar("ItemT", bound=Item)


class ResponseReply(EventReply):
    def __init__(self, call: Accepted) -> None:
        self._reasoning: type[Item] = ReasoningSummary if wants_summary(call.body) else Reasoning
        self._items: list[Item] = []
        self._chunks: list[Chunk] = []
        self._logprobs: list[TokenLogprob] = []  # Held until there is a message, as no other item has logprobs.
        self._numbers = count()
        self.response = {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
        self.response |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
        self.response |= {"usage": None} | echoed_settings(call)

    def start(self) -> Iterator[Json]:
        return self._numbered(map(self._snapshot, ("created", "in_progress")))

    def push(self, chunk: Chunk) -> Iterator[Json]:
        return self._numbered(self._push(chunk))

    def fail(self, error: SpoutError) -> Iterator[Json]:
        for item in self._items[-1:]:
            item.status = "incomplete"
        cause = {"code": "server_error", "message": str(error)}
        self._end("failed", error=cause)
        # The API's schema has the cause at the top. OpenAI's Python client raises only if it is under `error`.
        notice = {"type": "error", "param": None} | cause | error_body(error)
        return self._numbered([notice, self._snapshot("failed")])

    def _push(self, chunk: Chunk) -> Iterator[Json]:
        self._chunks.append(chunk)
        self._logprobs += chunk.logprobs
        if chunk.reasoning:
            reasoning = yield from self._continue(self._reasoning)
            yield reasoning.write(chunk.reasoning)
        if chunk.text or self._ends_with_message(chunk):
            message = yield from self._continue(Message)
            if chunk.text or self._logprobs:
                yield message.write(chunk.text, self._logprobs)
                self._logprobs = []
        for call in chunk.tool_calls:
            item = yield from self._open(FunctionCall(len(self._items), call))
            yield item.write(call.function.arguments)
        if chunk.summary:
            yield from self._finish(chunk.summary)

    def _ends_with_message(self, chunk: Chunk) -> bool:
        """An answer of no text is still a message."""
        if not chunk.summary or chunk.summary.stopped_while_thinking:
            return False
        return not chunk.tool_calls or any(isinstance(item, Message) for item in self._items[-1:])

    def _continue(self, kind: type[ItemT]) -> Generator[Json, None, ItemT]:
        if self._items and isinstance(last := self._items[-1], kind):
            return last
        return (yield from self._open(kind(len(self._items))))

    def _open(self, item: ItemT) -> Generator[Json, None, ItemT]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()
        return item

    def _finish(self, summary: Summary) -> Iterator[Json]:
        cut_off = summary.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        if self._items:
            yield from self._items[-1].close(status)
        ending: Json = {"warning": summary.warning} if summary.warning else {}
        if cut_off:
            ending["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            ending["completed_at"] = int(time.time())
        self._end(status, usage=_usage(summary), **ending, **replace(join(self._chunks), logprobs=()).token_details())
        yield self._snapshot(status)

    def _end(self, status: str, **fields: object) -> None:
        self.response = self.response | {"status": status, "output": [item.to_json() for item in self._items]} | fields

    def _snapshot(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self.response}

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        return (event | {"sequence_number": next(self._numbers)} for event in events)


def _usage(summary: Summary) -> Json:
    return {
        "input_tokens": summary.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": summary.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
    }
