"""How vLLM's processes end: with their parent, when Spout ends them, or by a signal."""

import ctypes
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess

import psutil

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when the thread that started it ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def kill_with_descendants(processes: Iterable[BaseProcess]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for worker in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
        process.kill()


def fatal_signal(processes: Iterable[BaseProcess]) -> str | None:
    """A sentence about the signal that ended one of these, if any did."""
    for process in processes:
        if process.exitcode and process.exitcode < 0:
            name = signal.Signals(-process.exitcode).name
            hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
            return f"its process was killed by {name}{hint}."
    return None
