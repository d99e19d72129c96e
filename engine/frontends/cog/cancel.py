"""The one use of coglet 0.23's private behaviour. It can go once coglet streams async generators.

Coglet cancels a prediction by cancelling the future of its `predict` coroutine. Ours has returned a
generator by then, so that would do nothing. The future is found among the task's done-callbacks.
"""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future


def on_cancel(action: Callable[[], object]) -> None:
    """Call from inside `predict`. Outside coglet there is no such future, and this does nothing."""
    for callback, _ in getattr(asyncio.current_task(), "_callbacks", None) or []:
        if inspect.isfunction(callback):
            for value in inspect.getclosurevars(callback).nonlocals.values():
                if isinstance(value, Future):
                    _hook(value, action)


def _hook(future: Future[object], action: Callable[[], object]) -> None:
    def cancel() -> bool:
        action()
        return False

    vars(future)["cancel"] = cancel
    if future.cancelled():
        action()
