"""Cog's server sorts the keys of every object, but a schema's order shapes both the prompt and the answer.

This can go once that server keeps the order.
"""

from typing import Any

from ...request.limits import check_size, parse_json
from ...request.types import Json
from .inputs import ORDERED_INPUTS

# OpenAI's examples have a schema's keys in this order, and so does most training data.
_USUAL = ("type", "title", "description", "enum", "items", "properties", "required", "additionalProperties")
# These keywords hold values and not schemas, so their keys are left as they are.
_DATA = ("const", "default", "enum", "examples")


def restore_key_order(fields: Json) -> None:
    """JSON that is sent as text keeps its order. An object gets the order that it most likely had."""
    for name in ORDERED_INPUTS:
        if isinstance(value := fields.get(name), str):
            fields[name] = parse_json(value, name) if value else None
        else:
            check_size({name: value})
            fields[name] = _in_usual_order(value)


def _in_usual_order(node: Any) -> Any:
    if isinstance(node, list):
        return [_in_usual_order(item) for item in node]
    if not isinstance(node, dict):
        return node
    ordered = {}
    for key, value in _beginning_with(_USUAL, node).items():
        if key == "properties" and isinstance(value, dict):
            # Generators such as pydantic and zod list the required properties in their own order.
            required = node["required"] if isinstance(node.get("required"), list) else []
            ordered[key] = {name: _in_usual_order(one) for name, one in _beginning_with(required, value).items()}
        else:
            ordered[key] = value if key in _DATA else _in_usual_order(value)
    return ordered


def _beginning_with(keys: Any, node: Json) -> Json:
    return {key: node[key] for key in keys if isinstance(key, str) and key in node} | node
