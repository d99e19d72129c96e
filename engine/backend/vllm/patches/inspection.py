"""Inspects a model's class in a fork. vLLM starts a new Python for that, which imports vLLM all over again."""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from ..hardware import cuda_is_started
from .target import Target

T = TypeVar("T")

_RUN = Target("vllm.model_executor.models.registry:_run_in_subprocess", "fn")
_in_new_python = _RUN.get()
# A fork can inherit a lock that another thread held, and then never answers.
_PATIENCE_SECONDS = 30


def _in_fork(fn: Callable[[], T]) -> T:
    """After any failure vLLM's own way runs, so that the error is vLLM's."""
    if not cuda_is_started():
        results, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_answer, args=(fn, sender))
        with results:
            with sender:
                child.start()
            try:
                with suppress(EOFError):
                    if results.poll(_PATIENCE_SECONDS):
                        return results.recv()
            finally:
                child.kill()
                child.join()
    return _in_new_python(fn)


def _answer(fn: Callable[[], object], sender: Connection) -> None:
    try:
        for output in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        sender.send(fn())
    finally:
        os._exit(0)


def install() -> None:
    """It can go once vLLM forks for this, or ships its models' details."""
    _RUN.set(_in_fork)
