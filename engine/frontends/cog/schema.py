"""The OpenAPI schema that `cog build` would write. Without it, Cog's server neither validates nor streams.

Like Cog's generator, this reads the source and doesn't run it.
"""

import ast
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...request.errors import SetupError
from ...request.types import Json

log = logging.getLogger("spout")

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_KEYWORDS = {
    **{name: name for name in ("default", "description", "deprecated", "choices")},
    **{"ge": "minimum", "le": "maximum", "min_length": "minLength", "max_length": "maxLength"},
    **{"regex": "pattern", "accept": "x-cog-accept"},
}
# Cog strips a string's quotes and decodes no escape. The only prefix that it understands is `r`.
_STRING = re.compile(r"""(?:"{3}|'{3})(.*).{3}|r?["'](.*).""", re.DOTALL)


class _Source:
    """A predictor's file, and its literals as Cog reads them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.text = path.read_text("utf-8-sig")
            self.module = ast.parse(self.text)
        except (SyntaxError, ValueError) as error:
            raise SetupError(f"{path} is not valid Python: {error}") from None
        self._constants: dict[str, ast.expr] = {}
        for node in self.module.body:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self._constants[name] = value
        methods = (node for node in ast.walk(self.module) if isinstance(node, ast.AsyncFunctionDef))
        if not (predict := next((method for method in methods if method.name == "predict"), None)):
            raise SetupError(f"{path} has no `async def predict`.")
        self.predict = predict

    def resolve(self, node: ast.expr) -> Any:
        """A literal, or the name of one that the module assigns."""
        return self.literal(self._constants.get(node.id, node) if isinstance(node, ast.Name) else node)

    def literal(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(str(value)) if quoted := _STRING.fullmatch(ast.get_source_segment(self.text, node) or ""):
                if (text := quoted[1] or quoted[2] or "") != value:
                    log.warning(
                        "Warning: %s, line %d: Cog decodes no escape and joins no strings, so Replicate's form would "
                        "show and send %.60r. Write the text as it is, inside three quotes.",
                        *(self.path, node.lineno, text),
                    )
                return text
            case ast.Constant(None | int() | float()):
                return node.value
            case ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant(int() | float())):
                return ast.literal_eval(node)
            case ast.List(items) | ast.Tuple(items):
                return [self.literal(item) for item in items]
            case ast.Dict(keys, values):
                return {str(self.literal(key)): self.literal(value) for key, value in zip(keys, values, strict=True)}
        raise ValueError(f"Cog can't read {ast.unparse(node) if node else '**'}")


def max_concurrency(path: Path) -> int | None:
    """The number in `@cog.concurrent(max=...)`, which `cog build` gives to the image's server."""
    source = _Source(path)
    for decorator in source.predict.decorator_list:
        match decorator:
            case ast.Call(ast.Attribute(_, "concurrent") | ast.Name("concurrent"), _, [ast.keyword("max", value)]):
                with suppress(ValueError):
                    if isinstance(number := source.resolve(value), int) and number > 0:
                        return number
                raise SetupError(f"{path}: the max of @cog.concurrent should be a positive integer.")
    return None


def _alternatives(annotation: ast.expr) -> list[Json | None]:
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            return _alternatives(left) + _alternatives(right)
        case ast.Subscript(ast.Name("Optional"), item):
            return [*_alternatives(item), None]
        case ast.Constant(None):
            return [None]
        case ast.Subscript(ast.Name("list"), item) if items := next(filter(None, _alternatives(item)), None):
            return [{"type": "array", "items": items}]
        case ast.Name("Path") | ast.Attribute(ast.Name("cog"), "Path"):
            return [{"type": "string", "format": "uri"}]
        case ast.Name(name) if name in _TYPES:
            return [{"type": _TYPES[name]}]
    raise ValueError(f"the type {ast.unparse(annotation)} is not supported")


def _keywords(source: _Source, default: ast.expr | None) -> Json:
    if not isinstance(default, ast.Call):
        return {"default": source.resolve(default)} if default else {}
    if ast.unparse(default.func) != "Input" or default.args:
        raise ValueError("Cog reads only Input(...), and only its keywords, such as default=")
    if unknown := [keyword.arg for keyword in default.keywords if keyword.arg not in _KEYWORDS]:
        raise ValueError(f"Cog reads no {unknown[0] or '**'} in Input(...)")
    named = ("default", "description", "choices")  # Cog looks up a module's constant only for these keywords.
    return {
        str(keyword.arg): (source.resolve if keyword.arg in named else source.literal)(keyword.value)
        for keyword in default.keywords
    }


def input_schema(name: str, annotation: ast.expr, keywords: Json, enums: Json) -> Json:
    """`keywords` are those of Cog's `Input`. An input with choices gets a schema of its own, added to `enums`."""
    kinds = _alternatives(annotation)
    nullable = {"nullable": True} if None in kinds else {}
    types: list[Json] = [kind | nullable for kind in kinds if kind]
    if not types:
        raise ValueError("it needs a type beside None")
    keywords = {_KEYWORDS[keyword]: value for keyword, value in keywords.items()}
    if not nullable and keywords.get("default") is None:
        keywords.pop("default", None)
    if len(types) > 1 and keywords.keys() & {"choices", "minimum", "maximum", "minLength", "maxLength", "pattern"}:
        raise ValueError("Cog takes no limits or choices on a union")
    if choices := keywords.pop("choices", None):
        kind = types[0].get("items", types[0])["type"]
        enums[name] = {"title": name, "description": "An enumeration.", "enum": choices, "type": kind}
        return {"allOf": [_ref(name)]} | nullable | keywords
    title = name.replace("_", " ").title()
    return (types[0] if len(types) == 1 else {"anyOf": types} | nullable) | keywords | {"title": title}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(title: str, **properties: Json | str) -> Json:
    """A property given as a string has that type, and its name as its title."""
    expanded = {
        name: {"type": value, "title": name.replace("_", " ").title()} if isinstance(value, str) else value
        for name, value in properties.items()
    }
    return {"title": title, "type": "object", "properties": expanded}


def _operation(summary: str, identifier: str, result: Json, validated: bool = False, **more: object) -> Json:
    responses = {"200": {"description": "Successful Response", **_content(result)}}
    if validated:
        responses["422"] = {"description": "Validation Error", **_content(_ref("HTTPValidationError"))}
    return {"summary": summary, "operationId": identifier, "responses": responses, **more}


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def component_schemas(inputs: Json) -> Json:
    times = {
        f"{event}_at": {"type": "string", "format": "date-time", "title": f"{event.title()} At"}
        for event in ("created", "started", "completed")
    }
    texts = dict.fromkeys(("id", "error", "logs", "status", "version"), "string")
    location = {"title": "Location", "type": "array", "items": {"anyOf": [{"type": "string"}, {"type": "integer"}]}}
    required = [name for name, schema in inputs.items() if not schema.keys() & {"default", "nullable"}]
    return {
        "Input": {"title": "Input", "type": "object", "properties": inputs}
        | ({"required": required} if required else {}),
        "Output": {
            "title": "Output",
            "type": "array",
            "items": {"type": "string"},
            "x-cog-array-type": "iterator",
            "x-cog-array-display": "concatenate",
        },
        "PredictionRequest": _object("PredictionRequest", id="string", input=_ref("Input")),
        "PredictionResponse": _object(
            "PredictionResponse", input=_ref("Input"), output=_ref("Output"), metrics="object", **texts, **times
        ),
        "Status": {
            "title": "Status",
            "type": "string",
            "description": "An enumeration.",
            "enum": ["starting", "processing", "succeeded", "canceled", "failed"],
        },
        "HTTPValidationError": _object(
            "HTTPValidationError", detail={"title": "Detail", "type": "array", "items": _ref("ValidationError")}
        ),
        "ValidationError": _object(
            "ValidationError",
            loc=location,
            msg={"title": "Message", "type": "string"},
            type={"title": "Error Type", "type": "string"},
        )
        | {"required": ["loc", "msg", "type"]},
    }


def openapi_schema(path: Path) -> Json:
    source = _Source(path)
    signature = source.predict.args
    defaults = [None] * (len(signature.args) - len(signature.defaults)) + signature.defaults
    inputs: Json = {}
    enums: Json = {}
    for order, (argument, default) in enumerate(zip(signature.args[1:], defaults[1:], strict=True)):
        try:
            if not argument.annotation:
                raise ValueError("it needs a type")
            schema = input_schema(argument.arg, argument.annotation, _keywords(source, default), enums)
            inputs[argument.arg] = schema | {"x-order": order}
        except ValueError as error:
            raise SetupError(f"{path}: {argument.arg} must use plain types and literals: {error}") from None
    predict = _operation(
        "Predict",
        "predict_predictions_post",
        _ref("PredictionResponse"),
        validated=True,
        description="Run a single prediction on the model",
        requestBody=_content(_ref("PredictionRequest")),
    )
    which = {"in": "path", "name": "prediction_id", "required": True}
    cancel = _operation(
        "Cancel",
        "cancel_predictions__prediction_id__cancel_post",
        {},
        validated=True,
        parameters=[which | {"schema": {"title": "Prediction Id", "type": "string"}}],
    )
    return {
        "openapi": "3.0.2",
        "info": {"title": "Cog", "version": "dev"},
        "paths": {
            "/": {"get": _operation("Root", "root__get", {})},
            "/health-check": {"get": _operation("Healthcheck", "healthcheck_health_check_get", {})},
            "/predictions": {"post": predict | {"x-cog-streaming": True}},
            "/predictions/{prediction_id}/cancel": {"post": cancel},
        },
        "components": {"schemas": component_schemas(inputs) | enums},
    }
