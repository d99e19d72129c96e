"""Stops Triton from printing a list of "leaked" objects when the program exits.

Spout's start and vLLM's workers call `gc.freeze()`, and Python never frees frozen objects. Triton's nanobind bindings
then report theirs, after Python has shut down. Unfreezing would stop that too, but adds seconds to every exit.
This can go once Triton turns nanobind's leak warnings off.
"""

import atexit
import gc
import os
import sys
from functools import partial


class _MuteWhenFreed:
    def __init__(self) -> None:
        # Bind the call now, because the `os` module has been torn down by the time `__del__` runs.
        self._mute = partial(os.dup2, os.open(os.devnull, os.O_WRONLY), 2)

    def __del__(self) -> None:
        self._mute()


def _mute_after_python() -> None:
    """Python clears `sys` last, so other exit handlers and destructors still reach stderr."""
    if gc.get_freeze_count() and "triton._C.libtriton" in sys.modules:
        vars(sys)["spout_quiet_exit"] = _MuteWhenFreed()


def install() -> None:
    atexit.register(_mute_after_python)
