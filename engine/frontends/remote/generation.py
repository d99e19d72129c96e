"""One try of a request at /generate/: its response becomes the chunks of a stream, or an error."""

from contextlib import suppress

import aiohttp

from ...request.errors import EngineError, RequestError, SpoutError
from ...request.outputs import TOKEN_FIELDS, Chunk
from ...request.types import Json
from ...runtime.stream import Stream, join
from ..lifecycle import SHUTTING_DOWN
from .identity import check_same_model, read_identity
from .replicas import Replicas
from .server import Interrupted, Server, Unavailable, read_json
from .wire import read_chunk, read_error, read_events

# The server sends a comment every 15 s while a request waits, so a shorter silence means nothing.
MIN_SILENCE_SECONDS = 30


class QueueFull(Exception):
    """The server has no place for the request yet."""


class Generation:
    def __init__(self, server: Server, replicas: Replicas, stall_timeout: float) -> None:
        self.whole = False
        """Whether a stream gets its answer only once it is complete, so that a lost one can begin again."""
        self.identity: dict[str, str] = {}
        """What is known of the model that must answer."""
        self.events = 0
        self._server, self._replicas, self._stall_timeout = server, replicas, stall_timeout

    async def generate(self, body: bytes, stream: Stream) -> None:
        """Raises `Unavailable` only if the stream has been given nothing."""
        # A replica whose machine has gone closes no connection, and the router's own health says nothing of it.
        silence = max(self._stall_timeout, MIN_SILENCE_SECONDS) if self._replicas.is_router else None
        with self._server.explaining_failures():
            async with self._server.generate(body, silence) as response:
                if response.status != 200 or response.content_type != "text/event-stream":
                    raise self._refusal(response, read_error(await read_json(response)))
                check_same_model(self._server.url, self.identity, read_identity(response.headers))
                self._replicas.note_answer()
                stream.start()
                await self._relay(response, stream)

    def _refusal(self, response: aiohttp.ClientResponse, error: SpoutError | None) -> Exception:
        if response.status == 429 and (error or self._replicas.is_router):
            return QueueFull()
        if error is None and response.status in (400, 413):
            said = f"{response.status} {response.reason}"
            return RequestError("body", f"was refused with {said} by {self._server.url}, or a proxy before it")
        if error is None or response.status in (401, 403, 404, 405):
            return self._server.refusal(response)
        return Unavailable(str(error)) if response.status == 503 else error

    async def _relay(self, response: aiohttp.ClientResponse, stream: Stream) -> None:
        held: list[Json] = []
        shown = ended = False
        failure: SpoutError = Interrupted(f"The connection to {self._server.url} was cut before the answer ended.")
        with suppress(aiohttp.ClientError):
            async for event in read_events(response):  # Reading on to the end lets the connection be used again.
                self.events += 1
                if "error" in event and (error := read_error(event)):
                    failure = await self._classify(error)
                    break
                ended = "finish_reason" in event
                if self.whole:
                    _hold(held, event)
                else:
                    shown = True
                    _write_chunk(read_chunk(event), stream)
                if ended and self.whole:
                    _write_chunk(join(list(map(read_chunk, held))), stream)
        if ended:
            return
        if isinstance(response.content.exception(), aiohttp.SocketTimeoutError):
            failure = Interrupted(f"A replica behind {self._server.url} has stopped answering.")
        raise EngineError(str(failure)) if shown and isinstance(failure, Unavailable) else failure

    async def _classify(self, error: SpoutError) -> SpoutError:
        """A dead engine's errors look like one request's. Only a lone server's health tells them apart."""
        if str(error) == SHUTTING_DOWN:
            return Unavailable(SHUTTING_DOWN)
        if isinstance(error, RequestError) or (not self._replicas.is_router and await self._server.health() == 200):
            return error
        return Interrupted(str(error))


def _hold(held: list[Json], event: Json) -> None:
    """Nearly every event has only text. Making a `Chunk` of each would cost more than all else that a batch does."""
    if held and len(event) == len(held[-1]) == 1:
        held[-1]["response"] += event["response"]
    else:
        held.append(event)


def _write_chunk(chunk: Chunk, stream: Stream) -> None:
    for name in TOKEN_FIELDS:
        if items := getattr(chunk, name):
            stream.attach(name, items)
    if chunk.summary:
        stream.finish(chunk)
    else:
        stream.write(chunk.text, chunk.reasoning)
