"""The schema of a model's version in Replicate's API. It equals predict.py's, but the wheel has no predict.py."""

import ast
from collections.abc import Mapping
from typing import Any

from ....request.types import Json
from ...cog.inputs import INPUTS, input_defaults
from ...cog.schema import component_schemas, input_schema


def openapi_schema(deployment: Mapping[str, Any]) -> Json:
    """`deployment` holds the defaults that a form built from the schema should show and send."""
    defaults, inputs = input_defaults(deployment), {}
    for order, (name, one) in enumerate(INPUTS.items()):
        keywords = one.limits | {"description": one.description, "default": defaults.get(name)}
        annotation = ast.parse(one.annotation, mode="eval").body
        inputs[name] = input_schema(name, annotation, keywords, enums={}) | {"x-order": order}
    info = {"title": "Cog", "version": "dev"}
    return {"openapi": "3.0.2", "info": info, "paths": {}, "components": {"schemas": component_schemas(inputs)}}
