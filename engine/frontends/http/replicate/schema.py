"""The schema of predict.py, derived from `Request`, as the wheel has no predict.py. A test keeps the two equal."""

from collections.abc import Iterator, Mapping
from typing import Any

from ....request.fields import ALIASES, Request
from ....request.types import Json
from ...cog.schema import component_schemas
from ...cog.translation import input_default

# These inputs can also be one string.
_ALSO_TEXT = ("stop", "banned_strings", "response_format", "tools")
_BOUNDS = {"ge": "minimum", "gt": "minimum", "le": "maximum"}  # Cog has no exclusive bound.
_COGS_LARGEST_BOUND = 2**31 - 1
# The aliases and `stream` were released before the fields that follow this one.
_BEFORE_ALIASES = "tool_choice"
_STREAM = "With messages, answer in OpenAI's JSON: in chunks if true, whole if false."


def openapi_schema(defaults: Mapping[str, Any]) -> Json:
    """`defaults` are the deployment's, which a form that is built from the schema should show and send."""
    inputs = {}
    for order, (name, types, keywords) in enumerate(_inputs()):
        nullable = {"nullable": True} if input_default(name, {}) is None else {}
        types = [kind | nullable for kind in types]
        about = {"default": input_default(name, defaults), "title": name.replace("_", " ").title(), "x-order": order}
        inputs[name] = (types[0] if len(types) == 1 else {"anyOf": types} | nullable) | keywords | about
    info = {"title": "Cog", "version": "dev"}
    return {"openapi": "3.0.2", "info": info, "paths": {}, "components": {"schemas": component_schemas(inputs)}}


def _inputs() -> Iterator[tuple[str, list[Json], Json]]:
    """Each input's name, types and other keywords."""
    fields = Request.model_json_schema()["properties"]

    def described(name: str, description: str | None) -> tuple[list[Json], Json]:
        types = _types(fields[name]) + ([{"type": "string"}] if name in _ALSO_TEXT else [])
        if name == "images":
            types[0]["items"]["format"] = "uri"
        return types, _bounds(name) | {"description": description}

    for name, field in Request.model_fields.items():
        yield name, *described(name, field.description)
        if name == _BEFORE_ALIASES:
            for alias, own in ALIASES.items():
                note = " A string is split at commas." if alias == "stop_sequences" else ""
                yield alias, *described(own, f"Another name for {own}.{note}")
            yield "stream", [{"type": "boolean"}], {"description": _STREAM}


def _types(schema: Json) -> list[Json]:
    """Cog describes neither what an object holds, nor the limits on a list."""
    if "anyOf" in schema:
        return [kind for member in schema["anyOf"] for kind in _types(member) if kind["type"] != "null"]
    kind = schema.get("type", "object")
    return [{"type": kind, "items": _types(schema["items"])[0]} if kind == "array" else {"type": kind}]


def _bounds(name: str) -> Json:
    rules = Request.model_fields[name].metadata
    bounds = {word: getattr(rule, key) for rule in rules for key, word in _BOUNDS.items() if hasattr(rule, key)}
    return {word: bound for word, bound in bounds.items() if bound <= _COGS_LARGEST_BOUND}
