"""The inputs of a project's predict.py, derived from `Request`."""

from collections.abc import Collection
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ...request.fields import ALIASES, Request
from ...request.types import Json
from .literals import cog_literal, python_literal

# Cog drops an input that it doesn't know, and many of Replicate's callers send `max_tokens`.
USUAL = (
    *("prompt", "system_prompt", "messages", "max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty"),
    *("stop", "seed", "response_format", "tools", "max_tokens"),
)
EVERY = (*Request.model_fields, *ALIASES, "stream")
# Cog sorts the keys of an object, and the order of a schema's keys shapes the answer.
_ORDERED = ("response_format", "tools")
# These take text as well. The list comes first, because `cog predict -i` reads a value as the first type.
_TYPES = {
    **dict.fromkeys(("stop", "stop_sequences", "banned_strings"), "list[str] | str"),
    **{"response_format": "dict | str", "tools": "list[dict] | str", "images": "list[cog.Path]", "stream": "bool"},
}
_STREAM = "With messages, answer in OpenAI's JSON: in chunks if true, whole if false."
_LONGEST_INLINE, _LINE = 40, 120


@dataclass
class Inputs:
    parameters: list[str] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)
    """Assignments of the defaults that are too long for the signature. Cog looks such a name up."""
    hidden: Json = field(default_factory=dict)
    """The defaults that Cog would misread, which go to `set_up` instead."""


def write_inputs(names: Collection[str], defaults: Json) -> Inputs:
    """These inputs, and each that has a default."""
    inputs = Inputs()
    for name in dict.fromkeys([*names, *defaults]):
        if name not in defaults:
            inputs.parameters.append(parameter(name))
        elif name in _ORDERED or not (literal := cog_literal(defaults[name])):
            inputs.hidden[name] = defaults[name]
            inputs.parameters.append(parameter(name, "None", " If unset, this model's own applies."))
        elif len(literal) > _LONGEST_INLINE or "\n" in literal:
            inputs.constants.append(f"{name.upper()} = {literal}")
            inputs.parameters.append(parameter(name, name.upper()))
        else:
            inputs.parameters.append(parameter(name, literal))
    return inputs


def parameter(name: str, default: str | None = None, note: str = "") -> str:
    """One parameter of `predict`, indented. `default` is source, and is the built-in one unless given."""
    info = Request.model_fields.get(ALIASES.get(name, name))
    kind = _TYPES.get(name) or _type_name(info and info.annotation)
    own = info.default if info and name not in ALIASES and not isinstance(info.default, list) else None
    default = default or python_literal(float(own) if kind == "float" and own is not None else own)
    description = _STREAM if not info else f"Another name for {ALIASES[name]}." if name in ALIASES else info.description
    keywords = [f"description={cog_literal(f'{description}{note}')}", f"default={default}"]
    for rule in info.metadata if info else ():
        for key, keyword in (("ge", "ge"), ("gt", "ge"), ("le", "le")):
            # Cog holds limits as floats, which can't say the seed's.
            if (limit := getattr(rule, key, None)) is not None and cog_literal(limit):
                keywords.append(f"{keyword}={float(limit) if kind == 'float' else limit}")
    nullable = " | None" if own is None or default == "None" else ""
    head, arguments = f"        {name}: {kind}{nullable} = Input(", ", ".join(keywords)
    if len(line := f"{head}{arguments}),") <= _LINE:
        return line
    if len(line := f"            {arguments}") <= _LINE:
        return f"{head}\n{line}\n        ),"
    return head + "".join(f"\n            {keyword}," for keyword in keywords) + "\n        ),"


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_name(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(_type_name(one) for one in arguments if one is not NoneType)
    if origin is list:
        return f"list[{_type_name(arguments[0])}]"
    return annotation.__name__ if annotation in (str, int, float, bool) else "dict"
