"""Whether a request that was lost is sent again, and when."""

import asyncio
import random
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

from ...request.errors import EngineError, SpoutError
from .replicas import Replicas
from .server import Interrupted, Server, Unavailable

MAX_TRIES = 8
MAX_INTERRUPTIONS = 3
# The pauses double from the first to the longest. Together they outlast the router's search for a dead replica.
FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE = 16  # As a multiple of the first.


class GaveUp(SpoutError):
    """One request has used up its tries, although the service is up."""


@dataclass
class Policy:
    server: Server
    replicas: Replicas
    patience: float
    """For how many seconds a router may have no replica."""
    last_try: asyncio.Lock = field(default_factory=asyncio.Lock)


class Tries:
    """The tries of one request."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._tries = self._interruptions = 0

    def turn(self) -> AbstractAsyncContextManager[None]:
        """A request that kills replicas takes its neighbours along. Last tries run singly, so that only it fails."""
        return self._policy.last_try if self._interruptions == MAX_INTERRUPTIONS - 1 else nullcontext()

    async def wait_after(self, loss: Unavailable) -> None:
        """Return when the next try is due. Raise `EngineError` if the service is gone, or else `GaveUp`."""
        server, replicas = self._policy.server, self._policy.replicas
        # A lone server that has failed won't be back soon. Behind a load balancer, another one answers /health.
        if not replicas.is_router and await server.health() != 200:
            raise EngineError(str(loss))
        pause = FIRST_PAUSE_SECONDS * min(2**self._tries, _LONGEST_PAUSE)
        self._tries += 1
        if replicas.is_router:
            await replicas.count()
        # When the router itself goes, it cuts every request, and none of them is the cause.
        self._interruptions += isinstance(loss, Interrupted) and replicas.is_reachable
        if self._tries == MAX_TRIES or self._interruptions == MAX_INTERRUPTIONS:
            await self._check_service(loss)
            raise GaveUp(f"The request failed {self._tries} times. The last cause: {loss}")
        await asyncio.sleep(pause * random.uniform(0.75, 1))
        while replicas.is_router and not await replicas.count():
            if replicas.seconds_away >= self._policy.patience:
                raise EngineError(f"{replicas.problem} It has been so for {replicas.seconds_away:.0f} s.")
            await asyncio.sleep(FIRST_PAUSE_SECONDS)

    async def _check_service(self, loss: Unavailable) -> None:
        """A proxy can report good health and yet pass nothing on. Every request would then fail in its turn."""
        if not isinstance(loss, Interrupted) and (await self._policy.server.get("/"))[0].status != 200:
            raise EngineError(str(loss))
