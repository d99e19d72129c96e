"""How many replicas are ready behind a URL, as vllm-router's /readiness tells it."""

import asyncio
import time

from ...request.errors import EngineError
from .server import Server

# When a replica dies, all of its requests ask at once. They share an answer that is no older than this.
FRESH_SECONDS = 0.1


class Replicas:
    def __init__(self, server: Server) -> None:
        self.is_router = False
        self.ready = 1
        self.is_reachable = True
        self.problem = ""
        """Why no replica is ready."""
        self._server = server
        self._away_since: float | None = None
        self._asked = -float("inf")
        self._asking = asyncio.Lock()

    @property
    def seconds_away(self) -> float:
        """For how long no replica has been ready."""
        return 0 if self._away_since is None else time.monotonic() - self._away_since

    def note_answer(self) -> None:
        self._away_since = None

    async def count(self) -> int:
        """Without a router it stays 1, as nothing tells how many servers are behind any other proxy."""
        async with self._asking:
            if time.monotonic() - self._asked >= FRESH_SECONDS:
                await self._ask()
                self._asked = time.monotonic()
        return self.ready

    async def _ask(self) -> None:
        began, ready, problem = time.monotonic(), 0, None
        try:
            response, reply = await self._server.get("/readiness")
            match reply:
                case {"total_workers": int()}:
                    self.is_router, ready = True, int(reply.get("healthy_workers", 0))
                case _:
                    raise self._server.refusal(response)
        except EngineError as error:
            problem = str(error).replace("Start `spout serve`", "Start the router")
        if not self.is_router:
            return
        self.ready, self.is_reachable = ready, problem is None
        self.problem = problem or f"The router at {self._server.url} has no healthy replica."
        self._away_since = None if ready else self._away_since or began
