"""An event loop in a thread of its own, which leaves nothing behind when it is closed."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import uvloop

# A loop that is stuck in a blocking call can't be ended. Its daemon thread is abandoned after this long.
_JOIN_SECONDS = 5


def _fill_standard_descriptors() -> None:
    """Open /dev/null on any closed standard descriptor. Otherwise libuv would take it, and abort on closing it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class LoopThread:
    def __init__(self, name: str) -> None:
        _fill_standard_descriptors()
        self.loop = uvloop.new_event_loop()
        self._executor = ThreadPoolExecutor(thread_name_prefix=name)
        self.loop.set_default_executor(self._executor)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def close(self, last: Coroutine[Any, Any, None] | None = None) -> None:
        """Run `last`, cancel the loop's tasks, and wait for its threads."""
        if last:
            wait([asyncio.run_coroutine_threadsafe(last, self.loop)], _JOIN_SECONDS)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(_JOIN_SECONDS)
        self._executor.shutdown(cancel_futures=True)

    def _run(self) -> None:
        # `asyncio.Runner` cleans up like this too, but starts a thread to do it, which Python 3.12 forbids at exit.
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()
