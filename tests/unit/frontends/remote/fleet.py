"""A stand-in for vllm-router and its replicas, on loopback, whose failures a test can script."""

import asyncio
import json
from collections import Counter
from contextlib import contextmanager

from aiohttp import web

from engine import Chunk, Summary
from engine.frontends.remote.identity import identity_header
from engine.runtime.loop import LoopThread


class Fleet:
    """It answers with the prompt in capitals, in two chunks, unless `fate` names a failure for that try."""

    def __init__(self):
        self.ready, self.slots = 2, 4
        self.is_router = self.names_its_model = True
        self.identity = {"model": "m", "weights": "old"}
        self.fate = lambda prompt, number: None
        self.may_finish = lambda prompt: True
        self.root_failures = 0
        self.tries = Counter()
        self.running, self.peak = set(), 0

    async def handle(self, request):
        if request.path == "/readiness" and self.is_router:
            counts = {"total_workers": 8} | ({"healthy_workers": self.ready} if self.ready else {})
            return web.json_response(counts, status=200 if self.ready else 503)
        if not self.ready:
            return web.Response(status=503, text="No available workers")
        match request.path:
            case "/" if self.root_failures:
                self.root_failures -= 1
                return web.Response(status=502, text="Backend request failed")
            case "/":
                return web.json_response({"model": "m", "max_model_len": 99, "max_concurrency": self.slots})
            case "/v1/models":
                return web.json_response({"data": [{"id": "m", "identity": self.identity}]})
            case "/health":
                return web.Response(text="All servers healthy")
            case "/generate/":
                prompt = (await request.json())["prompt"]
                self.tries[prompt] += 1
                self.running.add(prompt)
                self.peak = max(self.peak, len(self.running))
                try:
                    return await self._generate(request, prompt, self.fate(prompt, self.tries[prompt]))
                finally:
                    self.running.discard(prompt)
        return web.Response(status=404)

    async def _generate(self, request, prompt, fate):
        if isinstance(fate, int):
            return web.Response(status=fate, text="The router's own words")
        if fate in ("halted", "own error"):
            return web.json_response(error("It went wrong."), status=503 if fate == "halted" else 500)
        named = identity_header(self.identity, None) if self.names_its_model else {}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | named)
        await response.prepare(request)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        if fate != "cut early":
            await send({"response": prompt[:1].upper()})
        while fate == "frozen" or not self.may_finish(prompt):
            await asyncio.sleep(0.05)
        if fate in ("cut", "cut early"):
            await asyncio.sleep(0.01)
            request.transport.close()
        elif fate in ("dead", "shut down"):
            await send(error("The core died." if fate == "dead" else "The server is shutting down."))
        else:
            await send(Chunk(prompt[1:].upper(), Summary("stop", 1, 2, 0, 0.5, 2.0)).to_json("response"))
        return response


def error(message):
    return {"error": {"message": message, "type": "server_error", "param": None}}


@contextmanager
def running_fleet():
    fleet, thread = Fleet(), LoopThread("fleet")

    async def start():
        fleet.runner = web.ServerRunner(web.Server(fleet.handle, handler_cancellation=True), shutdown_timeout=0.01)
        await fleet.runner.setup()
        await web.TCPSite(fleet.runner, "127.0.0.1", 0, backlog=2048).start()
        return f"http://127.0.0.1:{fleet.runner.addresses[0][1]}"

    fleet.url = asyncio.run_coroutine_threadsafe(start(), thread.loop).result()
    try:
        yield fleet
    finally:
        thread.close(fleet.runner.cleanup())
