"""Tools and earlier calls as text, for templates that don't write them, and repaired for templates that do."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from ..request.types import Json

CallWriter = Callable[[list[Json]], str]  # Takes each call's name and arguments.


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_tools(tools: list[Json]) -> str:
    """The system turn for a template that has no place for tools. It asks for Hermes's syntax."""
    listed = "\n".join(map(dumps, tools))
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        'To call one, write <tool_call>{"name": "its name", "arguments": {its arguments}}</tool_call>'
    )


def write_compact_hermes(calls: list[Json]) -> str:
    return "\n".join(f"<tool_call>{dumps(call)}</tool_call>" for call in calls)


def write_hermes(calls: list[Json]) -> str:
    return "\n".join(f"<tool_call>\n{dumps(call)}\n</tool_call>" for call in calls)


def write_glm(calls: list[Json]) -> str:
    def pair(key: str, value: Any) -> str:
        return f"<arg_key>{key}</arg_key>\n<arg_value>{value if isinstance(value, str) else dumps(value)}</arg_value>\n"

    return "\n".join(
        f"<tool_call>{call['name']}\n{''.join(pair(*item) for item in call['arguments'].items())}</tool_call>"
        for call in calls
    )


def write_python(calls: list[Json]) -> str:
    def one(call: Json) -> str:
        return f"{call['name']}({', '.join(f'{key}={value!r}' for key, value in call['arguments'].items())})"

    return f"[{', '.join(map(one, calls))}]"


def write_functools(calls: list[Json]) -> str:
    return f"functools{dumps(calls)}"


def write_kimi(calls: list[Json]) -> str:
    written = "".join(
        f"<|tool_call_begin|>functions.{call['name']}:{number}"
        f"<|tool_call_argument_begin|>{dumps(call['arguments'])}<|tool_call_end|>"
        for number, call in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>"


def described_syntax(prompt: str, added_tokens: Json) -> CallWriter | None:
    """The syntax that a template's instructions ask for, where it doesn't write calls itself."""
    if "<arg_key>" in prompt:
        return write_glm
    if "<|tool_call|>" in prompt:
        return lambda calls: f"<|tool_call|>{dumps(calls)}"
    if "functools[" in prompt:
        return write_functools
    if "<tool_call>" in prompt and "arguments" in prompt and "<function=" not in prompt:
        return write_hermes
    # The prompts of LFM2 and Kimi K2 don't describe their syntax, so their added tokens identify it.
    if "<|tool_call_start|>" in added_tokens:
        return lambda calls: f"<|tool_call_start|>{write_python(calls)}<|tool_call_end|>"
    return write_kimi if "<|tool_calls_section_begin|>" in added_tokens else None


def parse_arguments(text: str) -> Json:
    """Templates want an object where OpenAI has JSON text, which an earlier answer may have left empty or cut off."""
    value: Any = text.strip() or None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        with suppress(ValueError):
            value = from_json(text, allow_partial="trailing-strings")
    return value if isinstance(value, dict) else {} if value is None else {"arguments": value}


def complete_tool(tool: Json) -> Json:
    """Add the keys that OpenAI's API lets a caller leave out, because many templates fail without them."""
    function = {"description": "", "parameters": {}} | tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | function["parameters"]
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            name: {"description": ""} | (schema if isinstance(schema, dict) else {})
            for name, schema in properties.items()
        }
    return tool | {"function": function | {"parameters": parameters}}


def simplify_tool(tool: Json) -> Json:
    """For templates that fail on a tuple, a union or a `$ref`: each such schema moves into its description."""
    function = complete_tool(tool)["function"]
    parameters = function["parameters"]
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {name: _simplify(schema) for name, schema in properties.items()}
    return tool | {"function": function}


def _simplify(schema: Json) -> Json:
    kind = schema.get("type")
    if kind in ("string", "integer", "number", "boolean"):
        return schema
    details = dumps({key: value for key, value in schema.items() if key != "description"})
    description = f"{schema['description']} Its JSON Schema is {details}".lstrip()
    return {"type": kind if kind == "array" else "object", "description": description}
