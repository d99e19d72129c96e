"""The table of endpoints. HTTP makes its routes from it, and RunPod and batches look their paths up in it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from ...request.errors import EngineError, RequestError, SpoutError
from ...request.types import Json
from . import errors
from .anthropic import MESSAGES
from .anthropic.errors import error_body as anthropic_error
from .calls import ApiCall
from .chat_adapter import ChatAdapter
from .events import Events
from .openai.completions import complete
from .openai.models import MODELS, get_model, list_models
from .openai.tokens import detokenize, render, tokenize
from .responses import RESPONSES

CHAT, COMPLETIONS, MODEL = "/v1/chat/completions", "/v1/completions", MODELS + "/{model:path}"
ErrorShape = Callable[[SpoutError, int], Json]


class Doc(NamedTuple):
    """An endpoint's entry in the OpenAPI schema. An endpoint with no example of a body takes GET, and others POST."""

    name: str
    description: str
    example: Json | None = None
    summary: str | None = None


@dataclass(frozen=True)
class Endpoint:
    answer: Callable[[ApiCall], Awaitable[Json | Events]]
    doc: Doc
    error_body: ErrorShape = errors.error_body
    bad_request: int = 400
    """The HTTP status for a `RequestError`."""
    batch: Literal["chat", "text"] | ChatAdapter | None = None
    """How a batch reads a line for this path: as a kind of completion, or by an adapter. With None, it refuses it."""


_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
_OPENAI, _VLLM, _COUNT = "As in OpenAI's API.", "As on vLLM's server.", "Count the prompt's tokens"
_RENDER = "The prompt's token ids, by which vllm-router chooses a replica."
_RESPONSES = partial(Doc, "respond", "As in OpenAI's Responses API.", {"input": "Hello"})
_MESSAGES = partial(Doc, "respond", "As in Anthropic's Messages API.", {"max_tokens": 256} | _HELLO)

ENDPOINTS = {
    CHAT: Endpoint(partial(complete, chat=True), Doc("completions", _OPENAI, _HELLO), batch="chat"),
    COMPLETIONS: Endpoint(
        partial(complete, chat=False), Doc("completions", _OPENAI, {"prompt": "Hello"}), batch="text"
    ),
    "/v1/responses": Endpoint(RESPONSES.answer, _RESPONSES("Answer"), batch=RESPONSES),
    "/v1/responses/input_tokens": Endpoint(RESPONSES.count_tokens, _RESPONSES(_COUNT)),
    "/v1/messages": Endpoint(MESSAGES.answer, _MESSAGES("Answer"), anthropic_error, batch=MESSAGES),
    "/v1/messages/count_tokens": Endpoint(MESSAGES.count_tokens, _MESSAGES(_COUNT), anthropic_error),
    MODELS: Endpoint(list_models, Doc("models", _OPENAI)),
    MODEL: Endpoint(get_model, Doc("model", _OPENAI), bad_request=404),
    f"{CHAT}/render": Endpoint(partial(render, chat=True), Doc("render", _RENDER, _HELLO)),
    f"{COMPLETIONS}/render": Endpoint(partial(render, chat=False), Doc("render", _RENDER, {"prompt": "Hello"})),
    "/v1/responses/render": Endpoint(RESPONSES.render, Doc("render", _RENDER, {"input": "Hello"})),
    "/v1/messages/render": Endpoint(MESSAGES.render, Doc("render", _RENDER, _HELLO), anthropic_error),
    "/tokenize": Endpoint(tokenize, Doc("tokens", _VLLM, _HELLO)),
    "/detokenize": Endpoint(detokenize, Doc("tokens", _VLLM, {"tokens": [1, 2]})),
}
RENDER_ROUTES = tuple(path for path in ENDPOINTS if path.endswith("/render"))


async def dispatch(call: ApiCall) -> Json | Events:
    """The response's JSON, or with `stream` its events. Await it on the engine's loop."""
    if call.engine.problem:
        raise EngineError(call.engine.problem)
    if not (endpoint := ENDPOINTS.get(MODEL if call.path.startswith(f"{MODELS}/") else call.path)):
        *others, last = (path for path in ENDPOINTS if path.rpartition("/")[0] not in ENDPOINTS)
        raise RequestError("route", f"should be {', '.join(others)} or {last}")
    return await endpoint.answer(call)
