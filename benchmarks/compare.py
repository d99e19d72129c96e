"""One round for one peer: start it, load it, stop it."""

import asyncio
import random
import re
import time
from itertools import pairwise
from statistics import median

import numpy as np

from .load import Timing, ask, rate
from .peers import Peer, Running, launch

_WAVES = {1: 5, 8: 1, 32: 1}  # A lone request is short, and so at the mercy of a moment.
STREAMS = tuple(_WAVES)
_WORDS = "river stone market winter garden letter window harbour forest engine doctor music bridge island paper city"


def _prompt(random_words: random.Random) -> str:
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


async def measure(peer: Peer, tokens: int, seed: int) -> dict[str, float]:
    words = random.Random(seed)
    async with launch(peer) as server:
        figures = await _start_up(server, words)
        await asyncio.gather(*(ask(server, _prompt(words), 4) for _ in range(8)))  # A warm-up.
        memory = []
        for streams in STREAMS:
            waves = [
                await asyncio.gather(*(ask(server, _prompt(words), tokens) for _ in range(streams)))
                for _ in range(_WAVES[streams])
            ]
            figures[f"tokens/s, {streams} streams"] = median(rate(wave, tokens) for wave in waves)
            figures |= _latencies([timing for wave in waves for timing in wave], streams)
            memory.append(server.memory())
        if server.process:
            figures["peak memory GB"] = max(memory)
        if peer.name == "cog":
            figures |= await _features(server, words, tokens)
    return figures


async def _start_up(server: Running, words: random.Random) -> dict[str, float]:
    ready = time.perf_counter()
    first = await ask(server, _prompt(words), 2)
    if not server.process:
        return {}
    phases = {f"start: {name} s": float(time) for name, time in re.findall(r"[:,] (\w+) ([\d.]+) s\b", server.log)}
    return {
        "launch to ready s": ready - server.launched,
        "launch to first token s": first.sent + first.first_token - server.launched,
    } | (phases if server.peer.protocol != "openai" else {})


async def _features(server: Running, words: random.Random, tokens: int) -> dict[str, float]:
    """Each beside a plain request of the same moment."""
    plain = await ask(server, _prompt(words), tokens)
    mixed = await ask(server, _prompt(words), tokens, mix_prompt=_prompt(words))
    step = (plain.ended - plain.chunks[0]) / (tokens - 1)
    extra = [
        (await ask(server, _prompt(words) + " ", 4, token_healing=True)).first_token
        - (await ask(server, _prompt(words) + " ", 4)).first_token
        for _ in range(5)
    ]
    return {
        "mixing ÷ plain": rate([mixed], tokens) / rate([plain], tokens),
        "healing's extra steps": median(extra) / step,
    }
