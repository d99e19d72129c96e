"""What the Responses and Messages APIs share: each is served as a chat completion with one choice."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial

from ...request.errors import ContextLengthError, RequestError, SpoutError
from ...request.fields import Request
from ...request.outputs import Chunk
from ...request.types import Json
from ...runtime.stream import ajoin
from ...runtime.usage import Usage
from .calls import ApiCall, CompletionCall
from .chat_body import ChatBody
from .events import Event, Events, stream_events
from .toolbox import ClientTool


@dataclass(frozen=True)
class Accepted:
    """A call that the engine has accepted. `model` is the name for the response."""

    body: Json
    request: Request
    model: str
    usage: Usage
    tools: Mapping[str, ClientTool] = field(default_factory=dict)


class EventReply(ABC):
    """Turns one answer's chunks into an API's events. Each event's `type` is also its name."""

    response: Json
    """The whole response, once the events of the last chunk have been read."""

    @abstractmethod
    def start(self) -> Iterator[Json]: ...

    @abstractmethod
    def push(self, chunk: Chunk) -> Iterator[Json]: ...

    @abstractmethod
    def keep_alive(self) -> Iterator[Json]:
        """An event that changes nothing. Some clients' idle timers don't count comments."""

    @abstractmethod
    def fail(self, error: SpoutError) -> Iterator[Json]:
        """The first event is named `error`, and has the cause in `error.message`."""

    def whole(self, answer: Chunk) -> Json:
        list(self.push(answer))
        return self.response


@dataclass(frozen=True)
class ChatAdapter:
    """An API's endpoints, made from its translations."""

    to_chat: Callable[[Json], ChatBody]
    """Rewrites a body as one of /v1/chat/completions. Fields that aren't this API's own are passed on."""
    field_names: Callable[[Json], Mapping[str, str]]
    """For a body, this API's names for the fields of a `Request`."""
    make_reply: Callable[[Accepted], EventReply]
    count_body: Callable[[int], Json]
    streams_overflow: bool = False
    """Whether a stream reports a prompt that is too long in its events, and not by its status."""

    async def answer(self, call: ApiCall) -> Json | Events:
        engine = call.engine
        with self._callers_field_names(call.body):
            completion = await self._read(call)
            (request,), model = completion.requests, completion.model_name(engine.settings)
            stream = engine.stream(request, interval=call.interval)
            reply = self.make_reply(Accepted(call.body, request, model, stream.usage, completion.tools))
            detailed = request.wants_token_details
            if not completion.options.stream:
                whole = partial(reply.whole, await ajoin(stream))
                return await engine.run_in_thread(whole, 0) if detailed else whole()
            try:
                return await stream_events(
                    [stream],
                    call.keep_alive,
                    on_start=lambda: _named(reply.start()),
                    on_chunk=lambda chunk, _: _named(reply.push(chunk)),
                    on_idle=lambda: _named(reply.keep_alive()),
                    on_error=lambda error: _named(reply.fail(self.renamed(error, call.body))),
                    is_large=lambda chunk: detailed and chunk.summary,  # The last events repeat every token's details.
                )
            except ContextLengthError as error:
                if not self.streams_overflow:
                    raise
                return _failed_at_once(reply, self.renamed(error, call.body))

    async def count_tokens(self, call: ApiCall) -> Json:
        return self.count_body(len((await self.render(call))["token_ids"]))

    async def render(self, call: ApiCall) -> Json:
        with self._callers_field_names(call.body):
            (request,) = (await self._read(call)).requests
            return {"token_ids": await call.engine.tokenize_on_loop(request)}

    async def _read(self, call: ApiCall) -> CompletionCall:
        # The size limits apply after translation. Before it, images and earlier reasoning would count as text.
        completion = await call.read(chat=True, translate=self.to_chat)
        if completion.options.n != 1:
            call.ignored = []  # A body that is refused as it is read has no ignored fields to report.
            raise RequestError("n", "should be 1, as this API has one answer; /v1/chat/completions gives several")
        return completion

    @contextmanager
    def _callers_field_names(self, body: Json) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise self.renamed(error, body) from None

    def renamed(self, error: SpoutError, body: Json) -> SpoutError:
        """Without this, an error would name a chat completion's field, which the caller never sent."""
        if not isinstance(error, RequestError):
            return error
        name, dot, path = error.field.replace(".function.", ".").partition(".")
        renamed = copy(error)
        renamed.field = (name if name in body else self.field_names(body).get(name, name)) + dot + path
        return renamed


def _named(events: Iterator[Json]) -> Iterator[Event]:
    return (Event(data, data["type"]) for data in events)


async def _failed_at_once(reply: EventReply, error: SpoutError) -> Events:
    yield list(_named(reply.start()))
    yield list(_named(reply.fail(error)))
