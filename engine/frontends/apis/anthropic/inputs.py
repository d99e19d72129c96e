"""A body of the Messages API -> that of a chat completion."""

from ....request.types import Json
from ..objects import JsonObject
from .turns import read_system, read_turns

_TRANSLATED = ("system", "tools", "tool_choice", "output_config", "output_format")
_HINTS = (
    *("cache_control", "inference_geo", "speed", "diagnostics", "user_profile_id", "workspace_id", "stream_options"),
    *("anthropic_version", "anthropic_beta", "betas"),
)
_REFUSED = {
    "container": "is not supported: Spout runs no code",
    "mcp_servers": "is not supported: connect to them in the client, and send their tools",
    "thread": "is not supported: nothing is stored, so send all the messages",
}
# If the caller sets one of these, a final assistant turn stays a message and doesn't become `answer_prefix`.
_PREFILL_FIELDS = ("answer_prefix", "continue_final_message", "add_generation_prompt", "prompt")


def to_chat(data: Json) -> Json:
    body = JsonObject(data)
    body.refuse(_REFUSED)
    chat = body.without(*_TRANSLATED, *_HINTS) | _tools(body)
    turns = read_turns(body)
    if turns and _is_prefix(turns[-1]) and all(data.get(name) is None for name in _PREFILL_FIELDS):
        chat["answer_prefix"] = "".join(part["text"] for part in turns.pop()["content"])
        if not turns:
            raise body.error("messages", "needs a user's turn before the assistant's")
    chat["messages"] = turns and read_system(body) + turns
    config = body.child("output_config")
    for output_format in (body.child("output_format"), config.child("format")):  # Old and new name.
        if output_format.data:
            kind = output_format.one_of("type", "json_schema")
            chat["response_format"] = {"type": kind, "json_schema": {"schema": output_format.require("schema", dict)}}
    if effort := config.get("effort", str):
        chat["reasoning_effort"] = effort
    if isinstance(thinking := data.get("thinking"), dict) and thinking.get("display") == "omitted":
        chat["include_reasoning"] = False
    return chat


def field_names(body: Json) -> dict[str, str]:
    """This API's names for the fields of a `Request`."""
    names = {"max_thinking_tokens": "thinking.budget_tokens"}
    names["response_format"] = "output_format" if body.get("output_format") else "output_config.format"
    if isinstance(turns := body.get("messages"), list):
        names["answer_prefix"] = f"messages.{len(turns) - 1}"
    return names


def _is_prefix(turn: Json) -> bool:
    return turn["role"] == "assistant" and "tool_calls" not in turn


def _tools(body: JsonObject) -> Json:
    fields: Json = {}
    if body.data.get("tools") is not None:
        fields["tools"] = [{"type": "function", "function": _function(tool)} for tool in body.children("tools")]
    if (choice := body.child("tool_choice")).data:
        kind = choice.one_of("type", "auto", "any", "tool", "none")
        if kind == "tool":
            fields["tool_choice"] = {"type": "function", "function": {"name": choice.require("name", str)}}
        else:
            fields["tool_choice"] = "required" if kind == "any" else kind
        if (single := choice.get("disable_parallel_tool_use", bool)) is not None:
            fields["parallel_tool_calls"] = not single
    return fields


def _function(tool: JsonObject) -> Json:
    tool.one_of("type", "custom", default="custom")  # The other types are tools that only Anthropic's models know.
    return {
        "name": tool.require("name", str),
        "description": tool.get("description", str),
        "parameters": tool.get("input_schema", dict),
        "strict": tool.get("strict", bool),
    }
