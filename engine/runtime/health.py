"""Detects a stalled engine: requests are waiting, and nothing makes progress."""

import threading
from collections.abc import Callable
from typing import NamedTuple

_POLL_SECONDS = 0.25


class Activity(NamedTuple):
    """Whether work is waiting for one stage, and a number that changes when that stage advances."""

    waiting: bool
    progress: int


class Watchdog:
    """It has a thread of its own, so that it also notices a blocked event loop."""

    def __init__(
        self, sample: Callable[[], dict[str, Activity]], timeout: float, on_stall: Callable[[str], None]
    ) -> None:
        self._sample = sample
        self._timeout = timeout
        self._on_stall = on_stall
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="spout-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        # Count polls, not clock time. Otherwise a host that suspends the whole process would cause a false stall.
        seen = {stage: (activity.progress, 0.0) for stage, activity in self._sample().items()}
        while not self._closing.wait(_POLL_SECONDS):
            for stage, activity in self._sample().items():
                progress, waited = seen[stage]
                waited = waited + _POLL_SECONDS * activity.waiting if activity.progress == progress else 0.0
                seen[stage] = activity.progress, waited
                if waited >= self._timeout:
                    self._on_stall(f"The engine stalled: {stage} made no progress for {self._timeout:g} s.")
                    return
