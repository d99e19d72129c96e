"""The OpenAPI schema that `cog build` would write. Without it, Cog's server neither validates nor streams.

Like Cog's generator, this reads the source and doesn't run it.
"""

import ast
from pathlib import Path

from ...errors import SetupError
from ...limits import Json

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_KEYWORDS = {"default": "default", "description": "description", "ge": "minimum", "le": "maximum"}


def predict_method(path: Path) -> ast.AsyncFunctionDef:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.AsyncFunctionDef) and node.name == "predict":
            return node
    raise SetupError(f"{path} has no `async def predict`.")


def _alternatives(annotation: ast.expr) -> list[Json | None]:
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            return _alternatives(left) + _alternatives(right)
        case ast.Constant(None):
            return [None]
        case ast.Subscript(ast.Name("list"), item):
            return [{"type": "array", "items": _alternatives(item)[0]}]
        case ast.Name("Path") | ast.Attribute(ast.Name("cog"), "Path"):
            return [{"type": "string", "format": "uri"}]
        case ast.Name(name) if name in _TYPES:
            return [{"type": _TYPES[name]}]
    raise ValueError(f"the type {ast.unparse(annotation)} is not supported")


def _input(argument: ast.arg, default: ast.expr, order: int) -> Json:
    if not (argument.annotation and isinstance(default, ast.Call)):
        raise ValueError("it needs a type and an Input(...)")
    kinds = _alternatives(argument.annotation)
    nullable = {"nullable": True} if None in kinds else {}
    types = [kind | nullable for kind in kinds if kind]
    keywords = {_KEYWORDS[keyword.arg or ""]: ast.literal_eval(keyword.value) for keyword in default.keywords}
    title = argument.arg.replace("_", " ").title()
    return (
        (types[0] if len(types) == 1 else {"anyOf": types} | nullable) | keywords | {"title": title, "x-order": order}
    )


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(title: str, **properties: Json | str) -> Json:
    """A property that is a string stands for that type, under its own name as title."""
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


def _components(inputs: Json) -> Json:
    times = {
        f"{event}_at": {"type": "string", "format": "date-time", "title": f"{event.title()} At"}
        for event in ("created", "started", "completed")
    }
    texts = dict.fromkeys(("id", "error", "logs", "status", "version"), "string")
    location = {"title": "Location", "type": "array", "items": {"anyOf": [{"type": "string"}, {"type": "integer"}]}}
    return {
        "Input": {"title": "Input", "type": "object", "properties": inputs},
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
    signature = predict_method(path).args
    inputs = {}
    for order, (argument, default) in enumerate(zip(signature.args[1:], signature.defaults, strict=False)):
        try:
            inputs[argument.arg] = _input(argument, default, order)
        except (ValueError, KeyError) as error:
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
        "components": {"schemas": _components(inputs)},
    }
