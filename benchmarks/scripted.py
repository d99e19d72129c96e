"""A scripted token source in vLLM's place. Importing this module puts it there.

A request's prompt is the rate to write at, in tokens a second; "0" is as fast as possible.
"""

import asyncio
from collections.abc import AsyncGenerator
from itertools import cycle, islice
from typing import Any
from unittest.mock import patch

from transformers import AutoTokenizer

from engine import Engine, Request
from engine.backend.protocol import DecodeParams, Step
from engine.frontends.cli.main import main
from engine.model import Model
from engine.weights.fetch import prepare

TEXT = "The keeper climbed the stairs, lit the lamp 🔦 and wrote:\n# Notes\nUsers came by, and the sea was calm. "


class ScriptedBackend:
    context = 2**20
    busy = takes_images = False
    progress = 0

    def __init__(self, script: list[int]) -> None:
        self._script = script

    async def tokens(self, params: DecodeParams) -> AsyncGenerator[Step, None]:
        rate = float(params.request.prompt) if params.request.prompt.isdigit() else 0
        loop = asyncio.get_running_loop()
        began = loop.time()
        for count, token in enumerate(islice(cycle(self._script), params.max_tokens)):
            await asyncio.sleep(began + count / rate - loop.time() if rate else 0)
            yield Step([token])

    def check(self, request: Request) -> None:
        """Nothing is refused."""

    def halt(self, reason: str) -> None:
        """There is no process to end."""

    async def close(self) -> None:
        """There is nothing to release."""


def _load(engine: Engine, metrics: bool) -> Model:
    tokenizer = AutoTokenizer.from_pretrained(prepare(engine.settings).folder)
    model = Model(engine.settings, tokenizer, len(tokenizer), ())
    backend: Any = ScriptedBackend(tokenizer.encode(TEXT, add_special_tokens=False))
    model.backend = backend
    return model


patch.object(Engine, "_load", _load).start()

if __name__ == "__main__":
    main()
