"""An engine that loads no model, and has a running `spout serve`, or several behind a router, answer instead."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

from ...request.defaults import apply_defaults
from ...request.errors import EngineError, SetupError, SpoutError
from ...request.fields import Request
from ...request.types import Json
from ...runtime.loop import LoopThread
from ...runtime.stream import Stream
from ...settings import ANY_NAME, Settings
from .generation import Generation, QueueFull
from .identity import check_same_model
from .replicas import Replicas
from .retries import GaveUp, Policy, Tries
from .server import Server, Unavailable
from .slots import Slots
from .wire import read_error, request_body

log = logging.getLogger("spout")
T = TypeVar("T")

RETRY_SECONDS = 1
POLL_SECONDS = 1
# Someone is waiting for the answer of `run` or `chat`, so these give up sooner than a batch.
_PATIENCE_SECONDS = 5
_CLIENT_SETTINGS = ("url", "api_key", "defaults", "max_concurrency", "stall_timeout", "model")


class RemoteEngine:
    """Usable from any thread. At most `concurrency` of its requests are at the server, and the rest wait here.

    A lost request is sent again if its stream has had no text. A lost service fails the streams that are under way
    with `EngineError`, and later ones try it again.
    """

    def __init__(self, settings: Settings, **values: Any) -> None:
        self.settings = Settings(**settings.model_dump() | values) if values else settings
        self._server = Server(self.settings)
        self.url = self._server.url
        self._replicas = Replicas(self._server)
        self._generation = Generation(self._server, self._replicas, self.settings.stall_timeout)
        self._policy = Policy(self._server, self._replicas, min(self.settings.stall_timeout, _PATIENCE_SECONDS))
        self._streams: set[Stream] = set()
        self._slots = Slots(self.settings.max_concurrency)
        self._is_capped = "max_concurrency" in {*settings.model_fields_set, *values}
        self._replica_slots = self.settings.max_concurrency
        self._tasks: list[asyncio.Task[None]] = []
        self.v1_defaults: Json = {}
        """The sampling values that apply on the server's /v1."""
        self._closed = self._warned_of_full_queue = self._has_losses = False
        self._thread = LoopThread("spout-remote")
        try:
            self.model_name = self._run(self._connect())
            self._check_model()
        except BaseException:
            self.close()
            raise
        if self.settings.model:
            self._generation.identity = {"model": self.model_name}
        _warn_of_unused(settings, self.model_name)

    @property
    def concurrency(self) -> int:
        return self._slots.limit

    def list_models(self) -> list[Json]:
        """The entries of the server's /v1/models: its model, and then its adapters."""
        return list(self._run(self._read("/v1/models"))["data"])

    def begin_batch(self, identity: dict[str, str]) -> None:
        """From now on, answers come whole and only from this model, and the limit follows the replicas' slots."""
        self._generation.whole, self._generation.identity = True, identity
        self._policy.patience = self.settings.stall_timeout
        self._run(self._begin_following())

    def stream(self, request: Request | str) -> Stream:
        """Start an answer. Cancelling it closes its connection, which frees the server."""
        request = apply_defaults(Request(request) if isinstance(request, str) else request, self.settings.defaults)
        stream = Stream()
        self._streams.add(stream)
        if self._closed:
            raise EngineError("The engine was closed.")
        serving = asyncio.run_coroutine_threadsafe(self._serve(request, stream), self._thread.loop)
        serving.add_done_callback(lambda _: self._streams.discard(stream))
        stream.bind(serving.cancel)
        return stream

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._fail_all("The engine was closed.")
            self._thread.close(self._disconnect())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._thread.loop).result()

    async def _connect(self) -> str:
        """Check the address and the key before anything is asked, and return the model's name."""
        await self._server.open()
        _, about = await asyncio.gather(self._replicas.count(), self._read("/"))
        self.v1_defaults = about.get("v1_defaults", {})
        self._replica_slots = about.get("max_concurrency", self._replica_slots)
        if not self._replicas.is_router:
            self._tasks.append(asyncio.create_task(self._watch()))
        return str(about["model"])

    async def _read(self, path: str) -> Json:
        """A router may pass the question to a replica that has just died, so it is asked again."""
        tries = Tries(self._policy)
        while True:
            try:
                return await self._read_once(path)
            except Unavailable as loss:
                await self._replicas.count()  # At the start, this also tells whether there is a router.
                if not self._replicas.is_router:
                    raise
                await tries.wait_after(loss)

    async def _read_once(self, path: str) -> Json:
        response, reply = await self._server.get(path)
        match path, reply:
            case "/", {"model": str(), "max_model_len": int(), "error": str(problem)}:
                raise Unavailable(f"The server at {self.url} is unhealthy: {problem}")
            case ("/", {"model": str(), "max_model_len": int()}) | ("/v1/models", {"data": [{"id": str()}, *_]}):
                return dict(reply)
        if response.status == 503 and (error := read_error(reply)):
            raise Unavailable(f"The server at {self.url} is not ready: {error}")
        raise self._server.refusal(response)

    def _check_model(self) -> None:
        """An answer must come from the model that was named."""
        wanted = self.settings.model
        if not wanted or os.path.realpath(wanted) == os.path.realpath(self.model_name):
            return
        if wanted != self.list_models()[0]["id"]:
            raise SetupError(
                f"SPOUT_MODEL is {wanted}, but the server at {self.url} runs {self.model_name}. "
                "Unset it or SPOUT_URL. To use one of the server's adapters, give --lora."
            )

    async def _disconnect(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._server.close()

    async def _serve(self, request: Request, stream: Stream) -> None:
        tries = Tries(self._policy)
        try:
            while True:
                try:
                    async with tries.turn(), self._slots:
                        return await self._send(request, stream)
                except Unavailable as loss:
                    self._has_losses = True
                    await tries.wait_after(loss)
        except GaveUp as error:  # A batch goes on without this line. Any other command has lost its only request.
            stream.finish(error if self._generation.whole else EngineError(str(error)))
        except SpoutError as error:
            stream.finish(error)
        except Exception as error:  # The reader would otherwise wait for ever.
            stream.finish(EngineError(f"The reply from {self.url} could not be read ({type(error).__name__})."))

    async def _send(self, request: Request, stream: Stream) -> None:
        body = await asyncio.to_thread(request_body, request) if request.images else request_body(request)
        while True:
            with suppress(QueueFull):
                return await self._generation.generate(body, stream)
            if not self._warned_of_full_queue:
                self._warned_of_full_queue = True
                log.warning("The server's queue is full. Waiting for a place.")
            await asyncio.sleep(RETRY_SECONDS)

    async def _begin_following(self) -> None:
        self._resize()
        if self._replicas.is_router:
            self._tasks.append(asyncio.create_task(self._follow()))
            if self._is_capped and self.concurrency < (slots := self._replicas.ready * self._replica_slots):
                log.warning("SPOUT_MAX_CONCURRENCY keeps this batch to %d of %d slots.", self.concurrency, slots)

    def _resize(self) -> None:
        """A quarter more than the slots wait at the replicas, so that a slot is filled again without a round trip."""
        if not self._is_capped:
            slots = max(1, self._replicas.ready) * self._replica_slots
            self._slots.resize(slots + slots // 4)

    async def _follow(self) -> None:
        """Replicas that come, or come back, may have other settings, and even another model."""
        known = self._replicas.ready
        is_stale = False
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (ready := await self._replicas.count()) != known:
                log.info("Replicas that are ready: %d.", ready)
            is_stale, known, self._has_losses = is_stale or ready != known or self._has_losses, ready, False
            self._resize()
            if ready and is_stale:
                try:
                    slots = (await self._read_once("/")).get("max_concurrency", 0)
                    self._replica_slots = max(self._replica_slots, slots)
                    card = (await self._read_once("/v1/models"))["data"][0]
                    check_same_model(self.url, self._generation.identity, card.get("identity", {}))
                    is_stale = False
                except Unavailable:
                    continue
                except EngineError as error:
                    self._fail_all(str(error))

    async def _watch(self) -> None:
        """A request can wait long in the queue, so silence is a failure only if /health gets no answer either."""
        half = self.settings.stall_timeout / 2
        while True:
            events, waiting = self._generation.events, self._streams.copy()
            await asyncio.sleep(half)
            silent = waiting & self._streams.copy() and events == self._generation.events
            if silent and await self._server.health(half) is None and events == self._generation.events:
                self._fail_all(f"The server at {self.url} has stopped answering.")

    def _fail_all(self, reason: str) -> None:
        for stream in self._streams.copy():
            stream.fail(EngineError(reason))


def _warn_of_unused(settings: Settings, model: str) -> None:
    given = settings.model_dump(exclude_defaults=True, exclude=set(_CLIENT_SETTINGS))
    if unused := [f"SPOUT_{name.upper()}" for name in given if (name, given[name]) != ("served_name", ANY_NAME)]:
        log.warning(
            "Warning: the server runs %s with its own settings, so these are ignored: %s.", model, ", ".join(unused)
        )
