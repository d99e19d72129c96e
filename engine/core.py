"""The engine: the whole way from a `Request` to its `Chunk`s."""

import asyncio
import atexit
import logging
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, nullcontext
from typing import TYPE_CHECKING, Any, Self, TypeVar

from .loop import LoopThread
from .request import RAW_TEMPLATE, Chunk, EngineError, Request, SpoutError, Summary, ToolCall
from .settings import Settings
from .stream import Stream, ajoin, join

if TYPE_CHECKING:
    from .model import Model, Plan

log = logging.getLogger("spout")
T = TypeVar("T")

# Tokenising takes about 150 bytes of memory a character, so larger prompts go one at a time.
_HUGE_PROMPT = 256 * 2**10


class Engine:
    """A loaded model, usable from any thread or event loop. Keyword arguments are those of `Settings`.

    It runs vLLM on an event loop of its own, in a thread, so that every front end can share it.
    """

    def __init__(self, settings: Settings | None = None, *, metrics: bool = False, **values: Any) -> None:
        self.settings = Settings(**(settings.model_dump() if settings else {}) | values)
        self.failure: Future[str] = Future()
        """Resolves to the cause if the engine dies or stalls."""
        self.problem: str | None = None
        """Why the engine takes no requests, or None while it is healthy."""
        self._closed = False
        self._streams: set[Stream] = set()
        self._slots = asyncio.Semaphore(self.settings.max_concurrency)
        self._mix_slots = asyncio.Semaphore(self.settings.max_mixes)
        self._huge_prompts = ThreadPoolExecutor(1)
        self._thread = LoopThread("spout-engine")
        self.startup_phases: dict[str, float] = {}
        """How many seconds each phase of the start took."""
        try:
            self._start(metrics)
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)

    def stream(self, request: Request | str, *, interval: float = 0.0) -> Stream:
        """Start an answer. With `interval`, chunks after the first come at least that many seconds apart."""
        request = Request(request) if isinstance(request, str) else request
        stream = Stream(interval)
        self._streams.add(stream)
        if problem := self.problem:
            self._streams.discard(stream)
            raise EngineError(problem)
        running = self.submit(self._serve(request, stream, time.perf_counter()))
        running.add_done_callback(lambda _: self._streams.discard(stream))
        stream.bind(running.cancel)
        return stream

    def generate(self, request: Request | str) -> Chunk:
        """The whole answer, as one chunk with its summary."""
        return join(list(self.stream(request)))

    async def agenerate(self, request: Request | str) -> Chunk:
        return await ajoin(self.stream(request))

    @property
    def active_requests(self) -> int:
        """Requests that are running or waiting for a slot."""
        return len(self._streams)

    @property
    def busy(self) -> bool:
        """Whether any request is under way, those of the OpenAI routes included."""
        return bool(self._streams) or self.model.backend.busy

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine on the engine's loop, the only place where vLLM's client may be used."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._thread.loop)

    async def off_loop(self, work: Callable[[], T], characters: int) -> T:
        """Do work that tokenises this much text in a thread, where it can't hold up the streams."""
        return await self._thread.loop.run_in_executor(self._huge_prompts if characters > _HUGE_PROMPT else None, work)

    def halt(self, reason: str) -> None:
        """Take no more requests, and fail those that are running with `reason`."""
        self.problem = self.problem or reason
        for stream in self._streams.copy():
            stream.fail(EngineError(self.problem))
        self.model.backend.halt(self.problem)

    def close(self) -> None:
        """Fail what is still running, and end vLLM's processes and the engine's threads."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        if hasattr(self, "model"):  # A start that failed has none.
            self.halt("The engine was closed.")
            self.submit(self.model.backend.close()).result()
        self._thread.close()
        self._huge_prompts.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, metrics: bool) -> None:
        from .backend.startup import Startup

        with Startup(self.settings, self._thread) as startup:
            self.model: Model = startup.load(self._on_failure, metrics)
            # Warms the sampler up, and fails now if it would later.
            self.generate(Request("Hello", max_new_tokens=2, prompt_template=RAW_TEMPLATE))
        self.startup_phases = startup.phases.seconds

    def _on_failure(self, cause: str) -> None:
        if not self.problem:
            self.halt(cause)
            self.failure.set_result(cause)

    async def _serve(self, request: Request, stream: Stream, arrived: float) -> None:
        try:
            async with self._mix_slots if request.mixes else nullcontext():
                plan = await self.off_loop(lambda: self.model.plan(request), request.characters)
                async with self._slots:
                    stream.start()
                    stream.finish(await self._answer(plan, stream, arrived))
        except SpoutError as error:
            stream.finish(error)
        except Exception as error:
            log.exception("A request failed unexpectedly.")
            stream.finish(SpoutError(f"The request failed with an internal {type(error).__name__}."))

    async def _answer(self, plan: "Plan", stream: Stream, arrived: float) -> Chunk:
        task, text = plan.task, plan.text
        withheld: list[str] = []
        # Tool calls are found in the whole answer, so none of it can go out before the end.
        write = withheld.append if task.request.offers_tools else stream.write
        first_token, ended = 0.0, False
        async with aclosing(plan.steps) as steps:
            async for tokens in steps:
                first_token = first_token or time.perf_counter()
                ended = tokens[-1] in task.end_tokens
                write(text.push(tokens[:-1] if ended else tokens))
                if ended or text.stopped:
                    break
        count = text.tokens + (ended and not text.stopped)
        rest = text.finish()
        calls: tuple[ToolCall, ...] = ()
        if task.request.offers_tools:
            rest, calls = await asyncio.to_thread(plan.structure.split, "".join(withheld) + rest)
        summary = Summary(
            finish_reason="tool_calls" if calls else "stop" if ended or text.stopped else "length",
            prompt_tokens=plan.prompt_tokens,
            completion_tokens=count,
            seed=task.seed,
            time_to_first_token=first_token - arrived,
            tokens_per_second=count / (time.perf_counter() - arrived),
            dropped_messages=plan.dropped_messages,
        )
        return Chunk(rest, summary, calls)
