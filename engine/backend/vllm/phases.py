"""The phases of a start: how long each takes, and whether the current one is making progress."""

import logging
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

log = logging.getLogger("spout")

PHASES = {
    "checks": "checking the host",
    "fetch": "fetching the weights",
    "imports": "importing vLLM",
    "configure": "reading the model's config and tokenizer",
    "load": "loading the weights",
    "compile": "compiling the model and sizing the KV cache",
    "capture": "capturing CUDA graphs and warming up the kernels",
    "warmup": "answering a first request",
}
_ANNOUNCEMENT = re.compile(r"^Spout's start enters its (\S+) phase at ([\d.]+)\.$", re.MULTILINE)
_REMINDER_SECONDS = 30


def announce(phase: str) -> None:
    """Called in vLLM's core, whose stderr is the engine log. All processes share the monotonic clock."""
    sys.stderr.write(f"\nSpout's start enters its {phase} phase at {time.monotonic():.3f}.\n")


class Phases:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        """The phases that have ended, in order."""
        self.current = "checks"
        self._since = self._reminded = time.monotonic()

    def enter(self, phase: str, at: float | None = None) -> None:
        at = at or time.monotonic()
        self.seconds[self.current] = round(at - self._since, 2)
        self.current, self._since, self._reminded = phase, at, at

    def follow(self, engine_log: str) -> None:
        """Enter the phases that the core has announced, and log a reminder while a long one runs."""
        for phase, at in _ANNOUNCEMENT.findall(engine_log):
            if phase != self.current and phase not in self.seconds:
                self.enter(phase, float(at))
        if (now := time.monotonic()) - self._reminded >= _REMINDER_SECONDS:
            self._reminded = now
            log.info("Still %s, after %.0f s.", PHASES[self.current], now - self._since)

    def finish(self) -> None:
        self.enter("")
        times = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in self.seconds.items())
        log.info("Loaded in %.1f s: %s.", sum(self.seconds.values()), times)


def work_done(processes: Iterable[psutil.Process]) -> float:
    """A count that grows by 1 for each second of CPU time, and for each 10 MB that is read, written or paged in."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error, OSError):  # It has ended, or the kernel keeps no I/O counts.
            total += sum(process.cpu_times()[:4]) + process.memory_info().rss / 1e7
            io = process.io_counters()
            total += (io.read_chars + io.write_chars) / 1e7
    return total


class StallDetector:
    """Tells a start that is slow from one that has stopped."""

    # An idle process still wakes up to poll, so a start must do more than this much work a second.
    _IDLE_RATE = 0.01

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._work = self._waited = 0.0

    def stalled(self, work: float, interval: float) -> bool:
        """Call after each wait of `interval` seconds. By the clock, a pause of the host would count as a stall."""
        self._waited += interval
        if abs(work - self._work) > self._IDLE_RATE * max(self._waited, 3):  # CPU time comes in ticks of 0.01 s.
            self._work, self._waited = work, 0.0
        return self._waited >= self._timeout
