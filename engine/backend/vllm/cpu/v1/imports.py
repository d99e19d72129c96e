"""Imports vLLM without its API server, which would only slow the start down."""

import sys
from importlib import import_module
from types import ModuleType

_ADAPTERS, _ADAPTER = "vllm.parser.engine.adapters", "ParserEngineReasoningAdapter"


class _DeferredAdapter(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, getattr(import_module(_ADAPTERS), _ADAPTER))


def import_without_web_api() -> None:
    """vLLM's core imports its API server for one `isinstance` check. A stub of that class defers the import."""
    import_module("vllm.config")
    stand_in = ModuleType(_ADAPTERS)
    setattr(stand_in, _ADAPTER, _DeferredAdapter(_ADAPTER, (), {}))
    sys.modules.setdefault(_ADAPTERS, stand_in)
    try:
        import_module("vllm.v1.structured_output")
    finally:
        if sys.modules[_ADAPTERS] is stand_in:
            del sys.modules[_ADAPTERS]
