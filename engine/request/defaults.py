"""Request fields that are typed as text, and a deployment's defaults for them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from types import UnionType
from typing import Any, Union, get_args, get_origin

from .errors import RequestError
from .fields import ALIASES, THINKING_SWITCHES, Request, with_defaults
from .limits import parse_json
from .types import Json


def _takes_json(annotation: Any) -> bool:
    """Whether a field holds a list or an object, and can't be given as plain text."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return str not in kinds and any(get_origin(kind) in (list, dict) for kind in kinds)


STRING_LISTS = ("stop", "choices", "banned_strings", "dry_sequence_breakers", "images")
JSON_FIELDS = [
    name for name, field in Request.model_fields.items() if _takes_json(field.annotation) and name not in STRING_LISTS
]
# These are what a caller asks. The others say how to answer, and so can have a deployment's default.
_CONTENT = ("prompt", "messages", "prompt_token_ids", "images")
DEFAULTABLE = [name for name in Request.model_fields if name not in _CONTENT]
# A request that sets one field of a group has decided them all.
_GROUPS = (("response_format", "regex", "choices"), ("tools", "regex", "choices"), ("mix_prompt", "mix_system_prompt"))


def from_text(name: str, text: str) -> Any:
    """A field's value, as typed in a flag, a variable or a cell. `Request` reads numbers and booleans itself."""
    if name in STRING_LISTS:  # One string, or a JSON array of them.
        return parse_json(text, name) if re.fullmatch(r'\[\s*(".*"\s*)?]', text, re.DOTALL) else [text]
    return parse_json(text, name) if name in JSON_FIELDS else text


def check_defaults(defaults: Mapping[str, Any]) -> Json:
    """The same defaults as plain JSON, under their own names. Raises `RequestError` if no request could have them."""
    if content := [name for name in _CONTENT if name in defaults]:
        raise RequestError(content[0], "is each caller's own, and can't have a default")
    stand_ins = {"mix_prompt": "-"} if "mix_alpha" in defaults else {}
    names = {ALIASES.get(name, name) for name, value in defaults.items() if value is not None}
    return Request("-", **stand_ins | dict(defaults)).model_dump(mode="json", include=names, exclude_none=True)


def build_request(fields: Mapping[str, Any], deployment: Mapping[str, Any], route: Mapping[str, Any] = {}) -> Request:
    """A caller's fields come first, then the deployment's defaults, then those of the route."""
    # These have to be there when the caller's fields are checked.
    early = {name: deployment[name] for name in ("max_new_tokens", *route) if name in deployment}
    if "prompt_template" in route:  # A route that continues raw text stays one.
        early.pop("prompt_template", None)
    if fields.get("mix_alpha") is not None and fields.get("mix_prompt") is fields.get("mix_system_prompt") is None:
        early |= {name: deployment[name] for name in ("mix_prompt", "mix_system_prompt") if name in deployment}
    return apply_defaults(with_defaults(fields, {**route, **early}), deployment)


def apply_defaults(request: Request, defaults: Mapping[str, Any]) -> Request:
    """Fill in the fields that the request left unset, but for those that can't go with its own."""
    if defaults and request._defaults is not defaults:  # A front end has done it in a thread, and the engine needn't.
        request = _fill(request, defaults).model_copy()
        request._defaults = defaults
    return request


def _fill(request: Request, defaults: Mapping[str, Any]) -> Request:
    decided = set(request.model_fields_set)
    decided.update(*(group for group in _GROUPS if decided.intersection(group)))
    if any(message.is_system for message in request.messages or ()):
        decided.add("system_prompt")
    if any(name in (request.chat_template_kwargs or ()) for name in THINKING_SWITCHES):
        decided.add("thinking")
    if not (wanted := {name: value for name, value in defaults.items() if name not in decided}):
        return request
    with suppress(RequestError):
        return request.updated(**wanted)
    for _ in range(2):  # One default can need another, as `min_tokens` does `max_new_tokens`.
        for name in list(wanted):
            with suppress(RequestError):
                request = request.updated(**{name: wanted[name]})
                del wanted[name]
    return request
