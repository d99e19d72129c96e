"""For each route, valid bodies that between them use all that it translates."""

from engine.frontends.apis import fields
from engine.request.fields import ALIASES, Request

from .models import PERSON, PERSON_FORMAT, WEATHER
from .pictures import data_url, disc

IMAGE = data_url(disc("red"))
FUNCTION = WEATHER["function"]
REQUEST_NAMES = {*Request.model_fields, *ALIASES}
OPENAI_NAMES = {*REQUEST_NAMES, *fields.CALL_FIELDS, *fields._OTHER_NAMES, *fields._SCHEMA_NAMES, *fields._REFUSED}
OPENAI_NAMES |= {"reasoning", "reasoning_effort", "enable_thinking", "custom_token_bans", "cfg_scale", "best_of"}

_HI = [{"role": "user", "content": "Hi"}]
_TURNS = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": "Weather?", "name": "ada"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "Sun"},
]
_CUSTOM = {"name": "patch", "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "x"}}}
_GROUP = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [{"type": "custom"} | _CUSTOM]}
CHATS = [
    {"messages": _TURNS, "tools": [WEATHER], "tool_choice": "auto", "n": 2, "seed": 1, "stop": ["zebra"]},
    {"messages": _HI, "tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    {"messages": _HI, "response_format": PERSON_FORMAT, "logprobs": True, "top_logprobs": 1, "max_tokens": 20},
    {
        "messages": _HI,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "reasoning": {"effort": "low", "max_tokens": 9, "enabled": True, "exclude": False},
        "chat_template_kwargs": {"tone": "dry"},
        "structured_outputs": {"choice": ["a", "b"]},
    },
    {
        "messages": [{"role": "assistant", "tool_calls": [{"custom": {"name": "patch", "input": "x"}}]}, _TURNS[-1]],
        "tools": [{"type": "custom", "custom": _CUSTOM}, {"type": "web_search"}],
    },
    {"messages": _HI, "thinking": {"type": "enabled", "budget_tokens": 9}, "guided_json": '{"type": "object"}'},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}]},
]
COMPLETIONS = [
    {"prompt": ["Once", "Twice"], "echo": True, "max_tokens": 3, "stream": True},
    {"prompt": [[1, 2]], "logprobs": 1, "logit_bias": {"5": 1}, "stop_token_ids": [7], "allowed_token_ids": [8]},
    {
        "prompt": "Once",
        "logit_bias": [[5, False], [6, 1]],
        "custom_token_bans": "7,8",
        "dry_multiplier": 1,
        "dry_sequence_breakers": '"a", "b"',
        "guidance_scale": 1.5,
        "negative_prompt": "Never",
    },
]
RESPONSES = [
    {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
            {"type": "reasoning", "summary": []},
            {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Sun"},
        ],
        "tools": [{"type": "function"} | FUNCTION],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
    },
    {
        "input": "Hi",
        "stream": True,
        "text": {"format": {"type": "json_schema", "name": "person", "schema": PERSON}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["message.output_text.logprobs"],
        "metadata": {"a": "b"},
        "truncation": "auto",
    },
    {"input": "Hi", "tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}},
    {
        "input": [
            {"type": "reasoning", "encrypted_content": "spout:SG0u", "content": [{"text": "Hm."}]},
            {"type": "custom_tool_call", "call_id": "a", "name": "patch", "namespace": "files", "input": "x"},
            {"type": "local_shell_call", "call_id": "b", "action": {"type": "exec", "command": ["ls"]}},
            {"type": "web_search_call", "id": "w"},
            {"type": "shell_call_output", "call_id": "b", "output": [{"stdout": "x", "outcome": {"exit_code": 0}}]},
            {"type": "tool_search_output", "call_id": "a", "tools": [_GROUP]},
        ],
        "tools": [_GROUP, {"type": "shell", "environment": {"type": "local"}}, {"type": "web_search"}],
    },
    {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]}]},
]
_DOCUMENTS = [
    {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}},
    {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "C"}]}},
    {"type": "search_result", "title": "D", "source": "E", "content": [{"type": "text", "text": "F"}]},
]
_BASE64 = {"type": "base64", "media_type": "image/png", "data": IMAGE.partition(",")[2]}
MESSAGES = [
    {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": _DOCUMENTS},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "weather", "input": {"a": 1}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "?", "is_error": True}],
            },
        ],
        "tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    },
    {
        "messages": _HI,
        "stream": True,
        "max_tokens": 20,
        "thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": PERSON}},
    },
    {
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "signature": "spout:SG0u"}, {"type": "other"}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "clock"}}}]},
            {"role": "user", "content": [{"type": "tool_reference", "tool_name": "bash"}]},
        ],
        "tools": [{"type": "computer_20250124", "name": "computer", "display_width_px": 9}, {"type": "other"}],
        "max_tokens": 0,
    },
    {"messages": [*_HI, {"role": "assistant", "content": "Well"}], "stop_sequences": ["zebra"]},
    {"messages": [{"role": "user", "content": [{"type": "image", "source": _BASE64}]}]},
]
INPUTS = [
    {"prompt": "Hi", "max_tokens": 20, "stop_sequences": "a,b", "logit_bias": {"5": 1}, "banned_strings": ["zebra"]},
    {"messages": _TURNS, "tools": [WEATHER], "response_format": PERSON_FORMAT},
    {"prompt": "Hi", "images": [IMAGE]},
]
PREDICTIONS = [
    {"version": "v", "stream": True, "webhook_events_filter": ["completed"], "webhook": None, "input": one}
    for one in [*INPUTS, {"messages": _HI, "stream": True, "response_format": '{"type": "json_object"}'}]
]
JOBS = [
    *INPUTS,
    {"prompt": "Hi", "apply_chat_template": True, "stream": True, "sampling_params": {"max_tokens": 3, "n": 1}},
    {"openai_route": "/v1/chat/completions", "openai_input": {"messages": _HI, "stream": True}},
    {"route": "/v1/responses", "body": {"input": "Hi"}},
]
ROUTES = {
    "/v1/chat/completions": (CHATS, OPENAI_NAMES),
    "/v1/completions": (COMPLETIONS, OPENAI_NAMES),
    "/v1/responses": (RESPONSES, OPENAI_NAMES),
    "/v1/responses/input_tokens": (RESPONSES, OPENAI_NAMES),
    "/v1/messages": (MESSAGES, OPENAI_NAMES),
    "/v1/messages/count_tokens": (MESSAGES, OPENAI_NAMES),
    "/v1/chat/completions/render": (CHATS, OPENAI_NAMES),
    "/v1/completions/render": (COMPLETIONS, OPENAI_NAMES),
    "/tokenize": ([{"prompt": "Hi", "return_token_strs": True}, {"prompt": ""}, CHATS[0]], OPENAI_NAMES),
    "/detokenize": ([{"tokens": [1, 2], "model": None}], ()),
    "/generate/": ([*INPUTS, {"prompt": "Hi", "history": [["a", "b"]], "stream": True}], REQUEST_NAMES),
}
