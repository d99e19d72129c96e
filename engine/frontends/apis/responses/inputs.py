"""A body of the Responses API -> that of a chat completion."""

from ....request.types import Json
from ..objects import JsonObject

# This API's names for the fields of a `Request`.
FIELD_NAMES = {"messages": "input", "max_new_tokens": "max_output_tokens", "response_format": "text.format"}
_TRANSLATED = ("input", "instructions", "tools", "tool_choice", "text", "truncation", "include")
# Bookkeeping and hints. `max_tool_calls` counts only calls to the tools that OpenAI hosts.
_HINTS = ("stream_options", "max_tool_calls", "prompt_cache_options", "storage_routing", "client_metadata")
_REFUSED = {
    "background": "is not supported: nothing is stored, so wait for the response or stream it",
    "prompt": "is not supported: no prompt is stored, so send instructions and input",
    "messages": "belongs to /v1/chat/completions; here the conversation is in input",
}


def to_chat(data: Json) -> Json:
    body = JsonObject(data)
    body.refuse(_REFUSED)
    messages = _messages(body)
    if (instructions := body.get("instructions", str)) and messages:
        messages.insert(0, {"role": "system", "content": instructions})
    chat = body.without(*_TRANSLATED, *_HINTS) | {"messages": messages} | _tools(body)
    if (text_format := body.child("text").child("format")).data:
        chat["response_format"] = _response_format(text_format)
    if data.get("truncation"):
        chat["truncate_history"] = body.one_of("truncation", "auto", "disabled") == "auto"
    if "message.output_text.logprobs" in (body.get("include", list) or ()) and chat.get("logprobs") is None:
        chat["logprobs"] = True
    return chat


def _messages(body: JsonObject) -> list[Json]:
    if isinstance(text := body.data.get("input"), str):
        return [{"role": "user", "content": text}] if text else []
    if not isinstance(text, list | None):
        raise body.error("input", "should be a string or a list of items")
    messages: list[Json] = []
    for item in body.children("input"):
        if not (message := _message(item)):
            continue
        last = messages[-1] if messages else {}
        # An answer's text and each of its calls are items of their own, but one turn to a chat template.
        if last.get("role") == message["role"] == "assistant" and ("tool_calls" in last or "tool_calls" in message):
            last["content"] += message["content"]
            last.setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    return messages


def _message(item: JsonObject) -> Json | None:
    """None for earlier reasoning, which is not sent to the model again."""
    if item.data.get("type") == "item_reference" or item.data.keys() == {"id"}:
        raise item.error("id", "is an item_reference, but nothing is stored: send the item itself, with store false")
    match item.one_of("type", "message", "function_call", "function_call_output", "reasoning", default="message"):
        case "message":
            role = item.one_of("role", "user", "assistant", "system", "developer")
            if item.data.get("content") is None and role != "assistant":
                raise item.error("content", "is missing")
            return {"role": role, "content": _parts(item, "content")}
        case "function_call":
            function = {"name": item.require("name", str), "arguments": item.get("arguments", str) or ""}
            call = {"id": item.require("call_id", str), "function": function}
            return {"role": "assistant", "content": [], "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.require("call_id", str), "content": _parts(item, "output")}
    return None


def _parts(item: JsonObject, key: str) -> list[Json]:
    return list(map(_part, item.children(key, "input_text")))


def _part(part: JsonObject) -> Json:
    kind = part.one_of("type", "input_text", "input_image", "output_text", "refusal", "text")
    if kind == "input_image":
        part.refuse({"file_id": "is not supported: no file is stored, so send a data URL as image_url"})
        return {"type": "image_url", "image_url": {"url": part.require("image_url", str)}}
    return {"type": "text", "text": part.require("refusal" if kind == "refusal" else "text", str)}


def _tools(body: JsonObject) -> Json:
    functions = None if body.data.get("tools") is None else list(map(_function, body.children("tools")))
    choice = body.data.get("tool_choice")
    if not isinstance(choice, str | None):
        options = body.child("tool_choice")
        if options.one_of("type", "function", "allowed_tools") == "function":
            choice = {"type": "function", "function": {"name": _function(options)["name"]}}
        else:
            choice = options.one_of("mode", "auto", "required", default="auto")
            functions = _allowed(options, functions or [])
    tools = functions and [{"type": "function", "function": function} for function in functions]
    return {"tools": tools, "tool_choice": choice}


def _allowed(options: JsonObject, functions: list[Json]) -> list[Json]:
    names = {_function(tool)["name"] for tool in options.children("tools")}
    if unknown := names - {function["name"] for function in functions}:
        raise options.error("tools", f"names {min(unknown)[:64]!a}, which is not in tools")
    return [function for function in functions if function["name"] in names]


def _function(tool: JsonObject) -> Json:
    tool.one_of("type", "function", default="function")
    if "function" in tool.data:  # Some clients keep the form of a chat completion.
        tool = tool.child("function")
    optional = {"description": str, "parameters": dict, "strict": bool}
    return {"name": tool.require("name", str)} | {key: tool.get(key, kind) for key, kind in optional.items()}


def _response_format(text_format: JsonObject) -> Json:
    kind = text_format.one_of("type", "text", "json_object", "json_schema")
    if kind != "json_schema":
        return {"type": kind}
    schema = {"name": text_format.get("name", str), "schema": text_format.require("schema", dict)}
    return {"type": kind, "json_schema": schema}
