"""Lets the front process work while vLLM's core loads. It can go once a client can be started without waiting."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.02


def start_beside(
    start: Callable[[], Any], work: Callable[[], T], cores_exist: Callable[[], bool], end_cores: Callable[[], object]
) -> tuple[Any, T]:
    """Call `start`, which makes vLLM's client, and `work` in a thread. If `work` fails, the start ends at once."""
    ended, client = threading.Event(), None

    def work_after_the_fork() -> Any:
        """Wait for the cores first: one forked during `work` could inherit a held lock, and deadlock."""
        while not cores_exist() and not ended.wait(_POLL_SECONDS):
            pass
        if ended.is_set() and client is None:
            return None
        try:
            return work()
        except Exception:
            end_cores()
            raise

    with ThreadPoolExecutor(1, "spout-start") as thread:
        working = thread.submit(work_after_the_fork)
        try:
            client = start()
        except Exception:
            ended.set()
            working.result()  # If `work` failed, it killed the cores, so its error is the real cause.
            raise
        finally:
            ended.set()  # Under Ray, the cores are not this process's children.
        try:
            return client, working.result()
        except Exception:
            client.shutdown(timeout=0)
            raise
