"""Edges of /v1 that the test model can't reach."""

import asyncio
from types import SimpleNamespace

from engine import Settings
from engine.frontends.runpod.worker import streaming_handler
from engine.prompt.prompter import Prompter
from tests.support.models import mistral_tokenizer


def test_a_completion_that_begins_with_bos_keeps_one():
    for text in ("<s>Q: Hi", "Q: Hi"):
        assert Prompter(mistral_tokenizer()).without_second_bos(mistral_tokenizer().encode(text)).count(1) == 1


def test_a_result_that_runpod_would_refuse_fails_by_name():
    async def events():
        for _ in range(30):
            yield "x" * 10**6

    async def answer(*_):
        return events()

    async def run():
        handle = streaming_handler(
            SimpleNamespace(submit=asyncio.create_task, settings=Settings()), SimpleNamespace(answer=answer)
        )
        return [part async for part in handle({"input": {"prompt": "Hi", "stream": True}})]

    *parts, last = asyncio.run(run())
    assert sum(map(len, parts)) < 20 * 10**6 and "20 MB" in last["error"]
