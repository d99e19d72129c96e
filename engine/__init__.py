"""Spout: an open LLM as a stream of text, on vLLM."""

from . import quiet_exit
from .core import Engine
from .errors import EngineError, RequestError, SetupError, SpoutError
from .jobs import Event, Job, JobQueue
from .outputs import Chunk, Summary, TokenLogprob
from .request import Request
from .settings import Settings
from .stream import Stream

__all__ = [
    "Chunk",
    "Engine",
    "EngineError",
    "Event",
    "Job",
    "JobQueue",
    "Request",
    "RequestError",
    "Settings",
    "SetupError",
    "SpoutError",
    "Stream",
    "Summary",
    "TokenLogprob",
]

quiet_exit.install()
