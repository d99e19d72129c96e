"""Lets the front process work while vLLM's core loads. It can go once a client can be started without waiting."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
from unittest.mock import patch

from vllm.renderers import hf
from vllm.v1.engine import utils

T = TypeVar("T")


def start_beside(start: Callable[[], Any], work: Callable[[], T], end_cores: Callable[[], object]) -> tuple[Any, T]:
    """Call `start`, which makes vLLM's client, and `work` in a thread. If `work` fails, the start ends at once."""
    wait, make_pool = utils.wait_for_engine_startup, hf.maybe_make_thread_pool
    working: list[Future[T]] = []
    tokenizers: list[Any] = []

    def empty_pool(tokenizer: Any, _copies: int) -> None:
        """vLLM would first copy the tokenizer twice, which is slow. It needs one copy, at the first request."""
        tokenizers.append(make_pool(tokenizer, 0))

    def all_work() -> T:
        try:
            made = work()
            for tokenizer in tokenizers:
                tokenizer.convert_ids_to_tokens(0)
        except Exception:
            end_cores()
            raise
        return made

    def work_and_wait(*arguments: Any, **keywords: Any) -> None:
        """By now the cores are forked, so they can't inherit a lock that the thread holds."""
        working.append(thread.submit(all_work))
        wait(*arguments, **keywords)

    with (
        ThreadPoolExecutor(1, "spout-start") as thread,
        patch.object(utils, "wait_for_engine_startup", work_and_wait),
        patch.object(hf, "maybe_make_thread_pool", empty_pool),
    ):
        try:
            client = start()
        except Exception:
            for future in working:
                future.result()  # If it failed, that is what ended the cores.
            raise
        try:
            return client, working[0].result() if working else all_work()  # Under Ray, vLLM waits in another way.
        except Exception:
            client.shutdown(timeout=0)
            raise
