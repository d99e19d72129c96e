"""Our chunks in the shapes of OpenAI's API."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Callable

from ...request import Chunk, Json, RequestError, SpoutError
from ...stream import Stream

CHAT, COMPLETIONS, MODELS = "/v1/chat/completions", "/v1/completions", "/v1/models"
Events = AsyncGenerator[str, None]
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Reply:
    """Formats one answer, as a chat completion or a text completion."""

    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._opened = False
        name = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, answer: Chunk) -> Json:
        return self._wrap(answer, "chat.completion", "message")

    def piece(self, chunk: Chunk) -> Json:
        return self._wrap(chunk, "chat.completion.chunk", "delta")

    def _wrap(self, chunk: Chunk, kind: str, key: str) -> Json:
        message: Json = {"content": chunk.text} if self._opened else {"role": "assistant", "content": chunk.text}
        self._opened = True
        if chunk.tool_calls:
            message["tool_calls"] = [{"index": i} | call.model_dump() for i, call in enumerate(chunk.tool_calls)]
        summary = chunk.summary
        choice = {"index": 0, "finish_reason": summary and summary.finish_reason, "logprobs": None}
        body: Json = {
            "object": kind if self._chat else "text_completion",
            "choices": [choice | ({key: message} if self._chat else {"text": chunk.text})],
        }
        if summary:
            body["usage"] = {
                "prompt_tokens": summary.prompt_tokens,
                "completion_tokens": summary.completion_tokens,
                "total_tokens": summary.prompt_tokens + summary.completion_tokens,
            }
        return self._head | body


async def event_stream(stream: Stream, shape: Callable[[Chunk], Json], closing: str = "") -> Events:
    """A stream as server-sent events. A request that is refused raises here, before any is sent."""

    async def events() -> Events:
        with stream:
            try:
                yield ""
                async for chunk in stream:
                    yield f"data: {json.dumps(shape(chunk))}\n\n"
            except SpoutError as error:
                yield f"data: {json.dumps(error_body(error))}\n\n"
        if closing:
            yield closing

    await stream.accepted()
    result = events()
    await anext(result)  # Closing a generator that has never run would not cancel the stream.
    return result


def error_body(error: SpoutError, status: int = 500) -> Json:
    """The form of every HTTP error. OpenAI's clients read it as it is."""
    field = error.field if isinstance(error, RequestError) else None
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if field or status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": field}}
