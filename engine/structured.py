"""JSON output and tool calls: the grammar that a request needs, and the calls in an answer."""

import json
import secrets
from typing import Any

from .request import MAX_SCHEMA_BYTES, MAX_SCHEMA_COUNT, FunctionCall, Json, Request, RequestError, SetupError, ToolCall

_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")

# What a chat template writes around a call tells the family. The first match wins.
_PARSERS = {
    "[TOOL_CALLS]": "mistral",
    "<function=": "qwen3_xml",
    "<arg_key>": "glm45",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "<|start_header_id|>": "llama3_json",
}


def choose_parser(template_source: str, template_takes_tools: bool, setting: str | None) -> str | None:
    """The name of vLLM's parser for this model's tool calls, if it is known."""
    if setting:
        from vllm.tool_parsers import ToolParserManager

        if setting not in (known := ToolParserManager.list_registered()):
            raise SetupError(f"SPOUT_TOOL_PARSER: {setting} is not one of {', '.join(known)}")
        return setting
    if not template_takes_tools:
        return "hermes"  # The form that ChatTemplate asks such models to use.
    return next((parser for sign, parser in _PARSERS.items() if sign in template_source), None)


def check_schema(schema: Any, field: str) -> None:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise RequestError(field, "needs a JSON Schema, as an object")
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise RequestError(field, "has a schema past the limit of 64 KiB")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise RequestError(field, f"is not a valid JSON Schema at {error.json_path}: {error.message[:200]}") from None
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            if isinstance(reference := node.get("$ref"), str) and not reference.startswith("#"):
                raise RequestError(field, "has a $ref to another document, which is never fetched")
            for key in _COUNTS:
                if isinstance(node.get(key), int | float) and node[key] > MAX_SCHEMA_COUNT:
                    raise RequestError(field, f"has {key} past the limit of {MAX_SCHEMA_COUNT}")
            pending += node.values()
        elif isinstance(node, list):
            pending += node
        elif isinstance(node, int) and not -(2**63) <= node < 2**63:  # vLLM could not send it to its core.
            raise RequestError(field, "has an integer past the limit of 64 bits")


def check_tools(tools: list[Json]) -> None:
    check_schema({"anyOf": [tool["function"].get("parameters") or {} for tool in tools]}, "tools")


def response_schema(response_format: Json) -> Json:
    """The schema in OpenAI's `response_format`. A bare JSON Schema stands for itself."""
    kind = response_format.get("type")
    schema: Any = response_format
    if kind == "json_object":
        schema = response_format.get("schema", {"type": "object"})
    elif kind == "json_schema":
        wrapper = response_format.get("json_schema")
        schema = wrapper.get("schema") if isinstance(wrapper, dict) else None
    check_schema(schema, "response_format")
    return dict(schema)


def _forced_choice(request: Request) -> str | Json | None:
    """`required`, or OpenAI's object that names one function, or None where the model is free."""
    choice = request.tool_choice
    if choice in (None, "", "auto", "none"):
        return None
    if not request.tools:
        raise RequestError("tool_choice", "needs tools")
    names = [tool.function.name for tool in request.tools]
    if choice == "required" or (choice == "any" and choice not in names):  # The second is LangChain's word for it.
        return "required"
    function = choice.get("function") if isinstance(choice, dict) else {"name": choice}
    if not isinstance(function, dict) or function.get("name") not in names:
        raise RequestError("tool_choice", f"should be auto, none, required or one of {', '.join(names)}")
    return {"type": "function", "function": {"name": function["name"]}}


class Structure:
    """The shape that one answer must have. `schema` constrains it; `split` finds its tool calls."""

    def __init__(self, request: Request, parser: str | None, tokenizer: Any) -> None:
        self._forced = _forced_choice(request)
        self._parser = parser
        self._tokenizer = tokenizer
        self.schema: Any = response_schema(request.response_format or {}) if request.wants_json else None
        if request.offers_tools:
            self._offer(request)

    def _offer(self, request: Request) -> None:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.tool_parsers.utils import get_json_schema_from_tools

        tools = request.offered_tools
        check_tools(tools)
        if not self._forced and not self._parser:
            raise RequestError("tool_choice", "auto needs SPOUT_TOOL_PARSER, as this model's family is not known")
        try:
            self._chat = ChatCompletionRequest(messages=[], tools=tools, tool_choice=self._forced or "auto")
            self.schema = get_json_schema_from_tools(self._chat.tool_choice, self._chat.tools)
        except Exception as error:  # vLLM's checks raise several unrelated types.
            raise RequestError("tools", str(error)) from None

    def split(self, answer: str) -> tuple[str, tuple[ToolCall, ...]]:
        """An answer's text and its calls. A call that was cut short stays text."""
        try:
            text, calls = self._find_calls(answer)
        except ValueError:
            return answer, ()
        # Mistral's templates accept only ids of nine letters or digits.
        return text, tuple(
            ToolCall(id=secrets.token_hex(5)[:9], function=FunctionCall(name=name, arguments=arguments))
            for name, arguments in calls
        )

    def _find_calls(self, answer: str) -> tuple[str, list[tuple[str, str]]]:
        if isinstance(self._forced, dict):
            return "", [(self._forced["function"]["name"], json.dumps(json.loads(answer)))]
        if self._forced:
            return "", [(call["name"], json.dumps(call["parameters"])) for call in json.loads(answer)]
        from vllm.tool_parsers import ToolParserManager

        parser = ToolParserManager.get_tool_parser(self._parser)(self._tokenizer, self._chat.tools)
        found = parser.extract_tool_calls(answer, self._chat)
        if not found.tools_called:
            return answer, []
        return found.content or "", [(call.function.name, call.function.arguments) for call in found.tool_calls]
