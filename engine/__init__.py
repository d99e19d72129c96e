"""Spout: an open LLM as a stream of text, on vLLM."""

from .core import Engine
from .jobs import Event, Job, JobQueue
from .request import Chunk, EngineError, Request, RequestError, SetupError, SpoutError, Summary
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
]
