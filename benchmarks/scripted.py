"""A scripted token source in vLLM's place. Importing this module puts it there.

A request's prompt is the rate to write at, in tokens a second; "0" is as fast as possible.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator
from itertools import cycle, islice
from typing import Any
from unittest.mock import AsyncMock, patch

from transformers import AutoTokenizer

from engine import Engine
from engine.decoding.task import Task
from engine.frontends.cli.main import main
from engine.model import Model
from engine.weights.fetch import prepare

TEXT = "The keeper climbed the stairs, lit the lamp 🔦 and wrote:\n# Notes\nUsers came by, and the sea was calm. "


class ScriptedBackend:
    context = 2**20
    busy = False

    def __init__(self, script: list[int]) -> None:
        self._script = script

    async def tokens(self, task: Task) -> AsyncGenerator[list[int], None]:
        rate = float(task.request.prompt) if task.request.prompt.isdigit() else 0
        loop = asyncio.get_running_loop()
        began = loop.time()
        for count, token in enumerate(islice(cycle(self._script), task.max_tokens)):
            await asyncio.sleep(began + count / rate - loop.time() if rate else 0)
            yield [token]

    def check(self, task: Task) -> None:
        """Nothing is refused."""

    def halt(self, reason: str) -> None:
        """There is no process to end."""

    async def close(self) -> None:
        """There is nothing to release."""


def _start(engine: Engine, metrics: bool) -> None:
    tokenizer = AutoTokenizer.from_pretrained(prepare(engine.settings).folder)
    engine.model = Model(engine.settings, tokenizer, len(tokenizer), ())
    backend: Any = ScriptedBackend(tokenizer.encode(TEXT, add_special_tokens=False))
    engine.model.backend = backend


patch.object(Engine, "_start", _start).start()

if __name__ == "__main__":
    if sys.argv[1] == "serve":
        patch("engine.frontends.openai.api.OpenAI", return_value=AsyncMock()).start()
    main()
