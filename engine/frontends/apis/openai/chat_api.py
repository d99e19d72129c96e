"""What the Responses and Messages APIs share: a body is rewritten as a chat completion's, and has one answer."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ....core import Engine
from ....request.errors import EngineError, RequestError, SpoutError
from ....request.fields import Request
from ....request.outputs import Chunk
from ....request.types import Json
from ....runtime.stream import Stream, ajoin
from ....runtime.usage import Usage
from .calls import CompletionCall, read_call
from .shapes import Events, event


@dataclass(frozen=True)
class Accepted:
    """A call that is with the model. `model` is the name for the response."""

    body: Json
    request: Request
    model: str
    usage: Usage


class EventReply(ABC):
    """Turns one answer's chunks into an API's events. Each event's `type` is also its name."""

    response: Json
    """The whole response, once the events of the last chunk have been read."""

    @abstractmethod
    def start(self) -> Iterator[Json]: ...

    @abstractmethod
    def push(self, chunk: Chunk) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: SpoutError) -> Iterator[Json]:
        """The first event is named `error`, and has the cause in `error.message`."""

    def whole(self, answer: Chunk) -> Json:
        list(self.push(answer))
        return self.response


class ChatAPI(ABC):
    """Use it on the engine's loop."""

    route: ClassVar[str]
    count_route: ClassVar[str]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @abstractmethod
    def to_chat(self, body: Json) -> Json:
        """The same call as a body of /v1/chat/completions. Fields that aren't this API's own are passed on."""

    @abstractmethod
    def spelling(self, body: Json) -> Mapping[str, str]:
        """This API's names for the fields of a `Request`."""

    @abstractmethod
    def reply(self, call: Accepted) -> EventReply: ...

    @abstractmethod
    def token_count(self, count: int) -> Json: ...

    async def answer(
        self,
        route: str,
        body: Json,
        interval: float,
        size: int | None = None,
        on_ignored: Callable[[list[str]], object] = lambda _: None,
    ) -> Json | Events:
        """The response's JSON, or with `stream` its server-sent events. `size` is the body's, in bytes."""
        engine = self._engine
        if engine.problem:
            raise EngineError(engine.problem)
        try:
            call = await engine.run_in_thread(
                partial(self._read, body), len(json.dumps(body)) if size is None else size
            )
            on_ignored(call.ignored)
            if route == self.count_route:
                return self.token_count(len(await engine.tokenize_on_loop(call.requests[0])))
            return await self._generate(call, body, interval)
        except RequestError as error:
            raise self._respelt(error, body) from None

    def _read(self, body: Json) -> CompletionCall:
        engine, settings = self._engine, self._engine.settings
        name = settings.served_name or settings.public_name
        # The limits apply to the chat's form, where images are known from text and old reasoning is gone.
        call = read_call(self.to_chat(body), True, name, engine.info.offers_adapter, settings.defaults)
        if call.options.n != 1:
            raise RequestError("n", "should be 1, as this API has one answer; /v1/chat/completions gives several")
        return call

    async def _generate(self, call: CompletionCall, body: Json, interval: float) -> Json | Events:
        engine, (request,) = self._engine, call.requests
        stream = engine.stream(request, interval=interval)
        await stream.accepted()
        model = request.lora or call.options.model or engine.settings.public_name
        reply = self.reply(Accepted(body, request, model, stream.usage))
        if call.options.stream:
            events = _events(stream, reply, request.wants_token_details)
            await anext(events)  # Closing a generator that has never run would not cancel the stream.
            return events
        whole = partial(reply.whole, await ajoin(stream))
        return await engine.run_in_thread(whole, 0) if request.wants_token_details else whole()

    def _respelt(self, error: RequestError, body: Json) -> RequestError:
        """The error under the name that the caller used."""
        name, dot, path = error.field.replace(".function.", ".").partition(".")
        respelt = copy(error)
        respelt.field = (name if name in body else self.spelling(body).get(name, name)) + dot + path
        return respelt


async def _events(stream: Stream, reply: EventReply, has_token_details: bool) -> Events:
    with stream:
        yield ""
        try:
            if opening := _named(reply.start()):
                yield opening
            async with aclosing(aiter(stream)) as chunks:
                async for chunk in chunks:
                    # The last events have every token's details, which take too long to format on the event loop.
                    slow = has_token_details and chunk.summary
                    events = reply.push(chunk)
                    yield await asyncio.to_thread(_named, events) if slow else _named(events)
        except SpoutError as error:
            yield _named(reply.fail(error))


def _named(events: Iterator[Json]) -> str:
    return "".join(f"event: {data['type']}\n{event(data)}" for data in events)
