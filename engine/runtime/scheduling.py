"""How callers share the engine: its slots, and the threads that prepare their requests."""

import asyncio
import os
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")

# In characters to tokenise, each of which takes about 150 bytes of memory meanwhile.
_LANES = (256 * 2**10, 16 * 2**10)
_QUICK_SWITCH_SECONDS = 0.0002


class FairQueue:
    """Slots for running answers. A free one goes to the waiting caller who holds the fewest, then to the oldest."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._holding: Counter[object] = Counter()
        self._waiting: dict[object, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def slot(self, caller: object) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller, deque()).append(turn)
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if turn.cancel() or turn.cancelled():
                self._forget(caller, turn)
            else:
                self._free += 1
                self._holding -= Counter([caller])
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            # Only as many callers as there are slots can hold any, so neither search is long.
            caller = next((caller for caller in self._waiting if caller not in self._holding), None)
            caller = caller or min(self._waiting, key=self._holding.__getitem__)
            turn = self._waiting[caller][0]
            self._forget(caller, turn)
            if not turn.cancelled():
                self._free -= 1
                self._holding[caller] += 1
                turn.set_result(None)

    def _forget(self, caller: object, turn: asyncio.Future[None]) -> None:
        if turn in (turns := self._waiting.get(caller, deque())):
            turns.remove(turn)
            if not turns:
                del self._waiting[caller]


class AdapterQueue:
    """Lets in the requests of as many adapters as a batch can hold, in the order in which they came.

    vLLM would pass over a request for one more adapter for as long as the others have any.
    """

    def __init__(self, adapters: int) -> None:
        self._adapters = adapters
        self._holding: Counter[int] = Counter()
        self._waiting: dict[asyncio.Future[None], int] = {}

    @asynccontextmanager
    async def slot(self, adapter: int) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = adapter
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if self._waiting.pop(turn, None) is None:
                self._holding -= Counter([adapter])
            self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting:
            turn, adapter = next(iter(self._waiting.items()))
            # The owner of a cancelled turn is about to take it out, and then comes back here.
            if turn.cancelled() or (adapter not in self._holding and len(self._holding) >= self._adapters):
                return
            del self._waiting[turn]
            self._holding[adapter] += 1
            turn.set_result(None)


class InputThreads:
    """Runs work on callers' input off the event loop. Inputs of a like size take turns, and smaller ones pass them."""

    def __init__(self) -> None:
        self._lanes = {size: ThreadPoolExecutor(1, "spout-large-input", _lower_priority) for size in _LANES}

    async def run(self, work: Callable[[], T], characters: int) -> T:
        loop = asyncio.get_running_loop()
        for size, lane in self._lanes.items():
            if characters > size:
                return await loop.run_in_executor(lane, _yielding_often, work)
        return await loop.run_in_executor(None, work)

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)


def _lower_priority() -> None:
    """On Linux this holds for the calling thread alone. Where cores are few, the model's steps then come first."""
    os.nice(10)


def _yielding_often(work: Callable[[], T]) -> T:
    """The event loop gives up the GIL at each system call, and by default would wait 5 ms to get it back."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _QUICK_SWITCH_SECONDS))
    try:
        return work()
    finally:
        if usual > _QUICK_SWITCH_SECONDS:  # Otherwise another thread has shortened it, and will put it back.
            sys.setswitchinterval(usual)
