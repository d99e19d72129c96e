"""A limit on the requests that are at the server, which can change while others wait."""

import asyncio
import resource
from collections import deque

# For the input, the journal, the event loop and Python itself.
_OTHER_FILES = 128


class Slots:
    """`async with` takes one. Requests get them in the order in which they asked."""

    def __init__(self, limit: int) -> None:
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self.resize(limit)

    def resize(self, limit: int) -> None:
        """A lower limit ends no request, and takes effect as they finish."""
        self.limit = _allow_connections(limit)
        self._admit()

    async def __aenter__(self) -> None:
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The slot was given just before the request was cancelled.
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._taken -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._taken < self.limit:
            if not (turn := self._waiting.popleft()).cancelled():
                self._taken += 1
                turn.set_result(None)


def _allow_connections(wanted: int) -> int:
    """How many of them can be open. Each takes a descriptor, and the usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or (needed := wanted + _OTHER_FILES) <= soft:
        return wanted
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(1, allowed - _OTHER_FILES)
