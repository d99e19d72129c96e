"""Undoes what vllm-router 0.1.17 does to a chat completion's body. It can go once the router passes bodies on whole."""

from typing import Any

from ...request.types import Json

# The router adds all of these to every body. They would otherwise override the deployment's defaults.
_ADDED = {
    **dict.fromkeys(("separate_reasoning", "stream_reasoning", "skip_special_tokens", "include_reasoning"), True),
    **dict.fromkeys(("no_stop_trim", "return_hidden_states", "ignore_eos", "continue_final_message"), False),
    "logprobs": False,
}


def as_the_caller_sent(body: Json) -> Json:
    if not _ADDED.keys() <= body.keys():
        return body
    body = {name: value for name, value in body.items() if name not in _ADDED or value is not _ADDED[name]}
    return body | {"tools": list(map(_strict_again, body["tools"]))} if isinstance(body.get("tools"), list) else body


def _strict_again(tool: Any) -> Any:
    """The router drops `strict`. OpenAI takes it only with a closed schema, so each such tool is taken to have it."""
    match tool:
        case {"function": {"parameters": {"additionalProperties": False}} as function}:
            return tool | {"function": {"strict": True} | function}
    return tool
