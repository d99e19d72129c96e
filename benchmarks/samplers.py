"""What a mix and each sampler cost on `spout serve`, as a ratio to plain requests measured just before or after."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from statistics import median
from timeit import timeit

from engine import Settings
from engine.request.types import Json

from .compare import back_and_forth, random_prompt
from .load import ask, rate
from .peers import Running, built_in_peer, launch
from .report import table

Measure = Callable[[], Awaitable[float]]

_DRY: Json = {"dry_multiplier": 0.8}
_XTC: Json = {"xtc_probability": 0.5}
_SAMPLED: Json = {"temperature": 0.8}
_BANS: Json = {"banned_strings": ["as an AI", "delve", "a testament to", "shivers down", "tapestry"]}
_VOCABULARY = 49152


class Cases:
    def __init__(self, server: Running, tokens: int) -> None:
        self._server = server
        self._tokens = tokens
        self._words = random.Random(0)

    def _prompt(self) -> str:
        return random_prompt(self._words)

    async def streams(self, count: int, mix: bool = False, **extra: object) -> float:
        extras = [extra | ({"mix_prompt": self._prompt()} if mix else {}) for _ in range(count)]
        timings = await asyncio.gather(*(ask(self._server, self._prompt(), self._tokens, **one) for one in extras))
        return rate(timings, self._tokens)

    async def beside_a_mix(self, count: int) -> float:
        mix = asyncio.create_task(ask(self._server, self._prompt(), 4000, mix_prompt=self._prompt()))
        await asyncio.sleep(0.2)
        try:
            return await self.streams(count)
        finally:
            mix.cancel()
            with suppress(asyncio.CancelledError):
                await mix
            await asyncio.sleep(0.2)

    async def one_token(self, **extra: object) -> float:
        timings = [await ask(self._server, self._prompt() + " ", 1, **extra) for _ in range(9)]
        return median(timing.ended - timing.sent for timing in timings)


def dry_costs(context: int) -> dict[str, float]:
    """DRY alone, on the CPU, in its worst case: a context of one repeated token."""
    import numpy as np
    import torch

    from engine.backend.vllm.sampling.dry import Repeats

    repeats, logits = Repeats(_VOCABULARY, torch.device("cpu")), torch.zeros(1, _VOCABULARY)
    settings, token = torch.tensor([0.8, 1.75, 2]).view(3, 1, 1), torch.tensor([7])
    start = timeit(lambda: repeats.start("a", [7] * context, np.zeros(_VOCABULARY, bool)), number=1)
    step = timeit(lambda: repeats.penalise(logits, ["a"], *settings), number=100)
    step += timeit(lambda: repeats.append(["a"], token), number=100)
    return {f"DRY at {context:,} tokens, ms to start": 1000 * start, f"DRY at {context:,} tokens, ms a step": 10 * step}


async def _round(cases: Cases, streams: int, number: int) -> dict[str, float]:
    async def both(one: Measure, other: Measure) -> list[float]:
        return back_and_forth([await measure() for measure in back_and_forth([one, other], number)], number)

    one, many, pairs = partial(cases.streams, 1), partial(cases.streams, streams), streams // 2
    ratios: dict[str, tuple[Measure, Measure]] = {"one mix ÷ one plain stream": (partial(one, mix=True), one)}
    ratios["time to first token, healed ÷ plain"] = partial(cases.one_token, token_healing=True), cases.one_token
    figures = {"tokens/s, 1 streams": await one()}
    if pairs:
        figures[f"tokens/s, {streams} streams"] = await many()
        ratios[f"{streams} plain streams beside a mix ÷ without it"] = partial(cases.beside_a_mix, streams), many
        ratios[f"{pairs} mixes ÷ {streams} plain streams"] = partial(cases.streams, pairs, mix=True), many
        sampled = partial(many, **_SAMPLED)
        for name, fields in (("five banned strings", _BANS), ("DRY", _DRY), ("XTC", _XTC)):
            ratios[f"{streams} sampled streams with {name} ÷ without"] = partial(sampled, **fields), sampled
    for name, measures in ratios.items():
        above, below = await both(*measures)
        figures[name] = above / below
    for context in (2000, 8000, 32000):
        figures |= dry_costs(context)
    return figures


async def main(settings: Settings, tokens: int, streams: int, rounds: int) -> None:
    async with launch(built_in_peer("http", settings)) as server:
        cases = Cases(server, tokens)
        await cases.streams(2, mix=True, **_DRY, **_BANS, **_SAMPLED)  # The first use of each builds its tables.
        await cases.one_token(token_healing=True)
        print(table({"spout serve": [await _round(cases, streams, number) for number in range(rounds)]}))
