"""A client's side of /generate/: the server's address, a request's body, and the chunks and errors that come back."""

import json
import mimetypes
import re
from base64 import b64encode
from collections.abc import AsyncIterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ...request.errors import ContextLengthError, RequestError, SetupError, SpoutError
from ...request.fields import ImageSource, Request
from ...request.limits import MAX_IMAGE_BYTES, check_image_bytes
from ...request.messages import ToolCall
from ...request.outputs import Chunk, Summary, TokenLogprob, ToolCallDelta
from ...request.types import Json

if TYPE_CHECKING:
    from aiohttp import ClientResponse

# People paste the address that another client, or their browser, was given.
_ROUTE = re.compile(r"(/v1(/chat/completions|/completions|/models)?|/generate|/playground|/docs|/health)$")
_OVERFLOW = re.compile(r"(.*)\. The prompt is too long: this model's maximum context length is (\d+) tokens\.", re.S)


def base_url(text: str) -> str:
    """The server's root, without a final slash. No error repeats the text, which may hold a password."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        host = (url.hostname or "").encode("idna").decode()
        valid = url.scheme in ("http", "https") and url.port != 0 and re.fullmatch(r"[\w.:%-]+", host)
    except ValueError:
        valid = False
    if not valid or host.isdigit():
        raise SetupError("SPOUT_URL: should be a server's address, like localhost:8000 or https://example.com")
    if url.username is not None or url.query:
        raise SetupError("SPOUT_URL: can't have a user, a password or a query. Give the key as SPOUT_API_KEY")
    return f"{url.scheme}://{url.netloc}{_ROUTE.sub('', url.path.rstrip('/'))}"


def request_body(request: Request) -> bytes:
    """Only the fields that were set, so that the server's defaults fill in the rest."""
    body = request.model_dump(mode="json", exclude_unset=True, exclude={"images"})
    if request.images:
        body["images"] = image_urls(request)
    return json.dumps(body | {"stream": True}, ensure_ascii=False).encode()


def image_urls(request: Request) -> list[str]:
    """The request's `images` as JSON can hold them. They are numbered after those of its messages."""
    first = len(request.image_sources) - len(request.images) + 1
    return [_image_url(image, number) for number, image in enumerate(request.images, first)]


def _image_url(image: ImageSource, number: int) -> str:
    if isinstance(image, str):
        return image
    kind = None
    if isinstance(image, Path):
        kind = mimetypes.guess_type(image)[0]
        try:
            with image.expanduser().open("rb") as file:
                image = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise RequestError("images", f"image {number} can't be read from {image!s}: {error.strerror}") from None
    check_image_bytes(len(image))
    return f"data:{kind or ''};base64,{b64encode(image).decode()}"


async def read_events(response: "ClientResponse") -> AsyncIterator[Any]:
    """aiohttp's own `readline` has a limit that a prompt's log-probabilities would pass."""
    unfinished = bytearray()
    async for part in response.content.iter_any():
        unfinished += part
        if b"\n" in part:
            *lines, unfinished = unfinished.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield json.loads(line[5:].decode())


def read_chunk(event: Json) -> Chunk:
    """The reverse of `Chunk.to_json`. Keys that a newer server adds are ignored."""
    summary = {field.name: event[field.name] for field in fields(Summary) if field.name in event}
    return Chunk(
        event["response"],
        Summary(**summary) if "finish_reason" in summary else None,
        tool_calls=tuple(map(ToolCall.model_validate, event.get("tool_calls", ()))),
        token_ids=tuple(event.get("token_ids", ())),
        logprobs=tuple(map(_read_logprob, event.get("logprobs", ()))),
        prompt_token_ids=tuple(event.get("prompt_token_ids", ())),
        prompt_logprobs=tuple(map(_read_logprob, event.get("prompt_logprobs", ()))),
        reasoning=event.get("reasoning", ""),
        tool_call_deltas=tuple(map(_read_delta, event.get("tool_call_deltas", ()))),
    )


def _read_delta(entry: Json) -> ToolCallDelta:
    return ToolCallDelta(entry["index"], entry["id"], entry["name"], entry["arguments"])


def _read_logprob(entry: Json) -> TokenLogprob:
    others = tuple(map(_read_logprob, entry.get("top_logprobs", ())))
    return TokenLogprob(entry["token_id"], bytes(entry["bytes"]), entry["logprob"], top_logprobs=others)


def read_error(body: Any) -> SpoutError | None:
    """The error that a local engine would have raised, or None if the body isn't one of Spout's errors."""
    match body:
        case {"error": {"message": str(message), "param": str(field)}}:
            problem = message.removeprefix(f"{field}: ")
            if overflow := _OVERFLOW.fullmatch(problem):
                return ContextLengthError(field, overflow[1], int(overflow[2]))
            return RequestError(field, problem)
        case {"error": {"message": str(message), "param": None}}:
            return SpoutError(message)
    return None
