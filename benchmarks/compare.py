"""The load that the peers get, and the figures taken from it."""

import asyncio
import random
import re
import time
from contextlib import AsyncExitStack
from itertools import pairwise, product
from statistics import median
from typing import TypeVar

import numpy as np

from .load import Timing, ask, rate
from .peers import Peer, Running, launch

T = TypeVar("T")
Runs = dict[str, list[dict[str, float]]]  # For each peer, the figures of each round.

STREAMS = (1, 8, 32)
_SINGLE_STREAM_WAVES = 5  # A single request is short, so its timing is noisy and needs more repeats.
_WORDS = "river stone market winter garden letter window harbour forest engine doctor music bridge island paper city"


def random_prompt(random_words: random.Random) -> str:
    """About 40 tokens that share no prefix with another prompt. Every peer gets the same ones."""
    return " ".join(random_words.choices(_WORDS.split(), k=30)) + ". Write a long story that uses these words:"


def _latencies(timings: list[Timing], streams: int) -> dict[str, float]:
    gaps = [later - earlier for timing in timings for earlier, later in pairwise(timing.chunks)] or [0.0]
    samples = {"first token": [timing.first_token for timing in timings], "between chunks": gaps}
    return {
        f"{name} {label} ms, {streams} streams": 1000 * float(np.percentile(values, percentile))
        for name, values in samples.items()
        for label, percentile in (("median", 50), ("p99", 99))
    }


def back_and_forth(items: list[T], turn: int) -> list[T]:
    """Reverse the order on odd turns, so that a drift in the machine's speed favours no peer."""
    return items[:: -1 if turn % 2 else 1]


async def measure(peer: Peer, tokens: int, seed: int, waves: int, cold: bool) -> dict[str, float]:
    """One round for one peer: start it, load it, stop it."""
    words = random.Random(seed)
    async with launch(peer) as server:
        figures = {f"cold {name}" if cold else name: value for name, value in (await _start_up(server, words)).items()}
        await _warm_up(server, words)
        memory = []
        for streams in STREAMS:
            figures |= (await _load([server], words, streams, tokens, waves))[peer.name]
            memory.append(server.memory())
        if server.process:
            figures["peak memory GB"] = max(memory)
    return figures


async def measure_paired(peers: list[Peer], tokens: int, rounds: int, waves: int) -> Runs:
    """All peers stay up and take turns with each wave, so that even small differences show through a drift."""
    words = random.Random(0)
    runs: Runs = {peer.name: [{} for _ in range(rounds)] for peer in peers}
    async with AsyncExitStack() as running:
        servers = [await running.enter_async_context(launch(peer)) for peer in peers]
        for server in servers:
            await _warm_up(server, words)
        for number, streams in product(range(rounds), STREAMS):
            for name, figures in (await _load(back_and_forth(servers, number), words, streams, tokens, waves)).items():
                runs[name][number] |= figures
    return runs


async def _warm_up(server: Running, words: random.Random) -> None:
    await asyncio.gather(*(ask(server, random_prompt(words), 4) for _ in range(8)))


async def _load(
    servers: list[Running], words: random.Random, streams: int, tokens: int, count: int
) -> dict[str, dict[str, float]]:
    waves: dict[str, list[list[Timing]]] = {server.peer.name: [] for server in servers}
    before = {server.peer.name: server.cpu_seconds() for server in servers}
    for turn in range(max(count, _SINGLE_STREAM_WAVES) if streams == 1 else count):
        prompts = [random_prompt(words) for _ in range(streams)]
        for server in back_and_forth(servers, turn):
            waves[server.peer.name].append(await asyncio.gather(*(ask(server, prompt, tokens) for prompt in prompts)))
    figures = {
        name: {f"tokens/s, {streams} streams": median(rate(wave, tokens) for wave in own)}
        | _latencies([timing for wave in own for timing in wave], streams)
        for name, own in waves.items()
    }
    for server in servers:
        name = server.peer.name
        for part, start, end in zip(("front end", "core"), before[name], server.cpu_seconds(), strict=True):
            if end > start:
                written = tokens * streams * len(waves[name])
                figures[name][f"{part}: CPU µs a token, {streams} streams"] = 1e6 * (end - start) / written
    return figures


async def _start_up(server: Running, words: random.Random) -> dict[str, float]:
    ready = time.perf_counter()
    first = await ask(server, random_prompt(words), 2)
    if not server.process:
        return {}
    phases = {f"start: {name} s": float(time) for name, time in re.findall(r"[:,] (\w+) ([\d.]+) s\b", server.log)}
    return {
        "launch to ready s": ready - server.launched,
        "launch to first token s": first.sent + first.first_token - server.launched,
    } | (phases if server.peer.protocol != "openai" else {})
