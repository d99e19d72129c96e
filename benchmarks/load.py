"""One streamed request to any peer, timed."""

import json
import time
from dataclasses import dataclass

from engine import SpoutError
from engine.request.types import Json

from .peers import Running


@dataclass(frozen=True)
class Timing:
    sent: float
    chunks: list[float]  # When each piece of text arrived.
    ended: float

    @property
    def first_token(self) -> float:
        return (self.chunks or [self.ended])[0] - self.sent


def spout_fields(prompt: str, tokens: int, extra: Json) -> Json:
    exactly = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"prompt": prompt, "prompt_template": "{prompt}", "temperature": 0} | exactly | extra


async def ask(server: Running, prompt: str, tokens: int, **extra: object) -> Timing:
    """A raw prompt, greedy, for exactly `tokens` tokens."""
    protocol = server.peer.protocol
    if protocol == "openai":
        if not server.model:
            async with server.session.get("/v1/models") as listing:
                server.model = (await listing.json())["data"][0]["id"]
        body: Json = {"model": server.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        path, body = "/v1/completions", body | {"ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
    elif protocol == "http":
        path, body = "/generate/", spout_fields(prompt, tokens, extra) | {"stream": True}
    else:
        path, body = "/predictions", {"input": spout_fields(prompt, tokens, extra)}

    sent, chunks, counted = time.perf_counter(), [], None
    for _ in range(100):  # Cog can answer 409 to one of two requests that arrive together. The wait is timed.
        response = await server.session.post(path, json=body, headers={"Accept": "text/event-stream"})
        if response.status != 409:
            break
        response.release()
    async with response:
        async for line in response.content:
            if line.startswith(b"data:") and line.strip() != b"data: [DONE]":
                data = json.loads(line[5:])
                if data.get("chunk") or data.get("response") or (data.get("choices") or [{}])[0].get("text"):
                    chunks.append(time.perf_counter())
                counted = (data.get("usage") or data.get("metrics") or data).get("completion_tokens", counted)
    if counted != tokens:
        raise SpoutError(f"{server.peer.name} answered {response.status} with {counted} tokens, not {tokens}")
    return Timing(sent, chunks, time.perf_counter())


def rate(timings: list[Timing], tokens: int) -> float:
    """Output tokens a second, from the first request sent to the last one ended."""
    return len(timings) * tokens / (max(t.ended for t in timings) - min(t.sent for t in timings))
