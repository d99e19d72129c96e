"""Checks a /v1 request for all that vLLM 0.32 doesn't check, or checks only by crashing its worker.

Each check can go once vLLM refuses the same input with an error.
"""

from itertools import islice
from typing import Any

from ...request import Json, Request, RequestError
from ...structured import check_tools, response_schema
from ...vocabulary import Vocabulary

MAX_SEQUENCES = 128
# The core keeps several copies of the prompt for each of `n` answers.
MAX_REPEATED_TOKENS = 2**18
MAX_LOGPROBS = 20
# The GPU model runner has tables of these sizes.
MAX_LISTED_TOKENS = 1024
MAX_STOP_TOKENS = 128
_CHARACTER_BYTES = 4

_SHARED = {
    *("model", "user", "stream", "stream_options", "n", "seed", "max_tokens", "min_tokens", "response_format"),
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "logit_bias", "allowed_token_ids"),
    *("logprobs", "skip_special_tokens", "return_token_ids", "return_tokens_as_token_ids", "cache_salt"),
}
# Whatever else vLLM takes can load data, unpickle it, or reach inside the engine.
CHAT_FIELDS = _SHARED | {
    *("messages", "max_completion_tokens", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"),
    *("add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
}
COMPLETION_FIELDS = _SHARED | {"prompt", "echo", "add_special_tokens"}
_AS_EVERYWHERE = (
    *("seed", "stop", "repetition_penalty", "top_k", "max_tokens", "max_completion_tokens"),
    *("response_format", "tools", "tool_choice"),
)
# Clients send these though they ask for nothing.
_NEUTRAL = {
    "store": False,
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "spaces_between_special_tokens": True,
    "service_tier": "auto",
}


def without_blanks(body: Json) -> Json:
    return {name: value for name, value in body.items() if value is not None and value != _NEUTRAL.get(name)}


def check_body(body: Json, chat: bool) -> None:
    """What shows in the JSON alone."""
    if unknown := body.keys() - (CHAT_FIELDS if chat else COMPLETION_FIELDS):
        raise RequestError(min(unknown)[:64], "is not supported on this route")
    request = Request("-", **{name: body.get(name) for name in _AS_EVERYWHERE})
    if response_format := request.response_format:
        kind = response_format.get("type")
        if kind not in ("text", "json_object", "json_schema"):
            raise RequestError("response_format", "should have the type text, json_object or json_schema")
        if "schema" in response_format:
            raise RequestError("response_format", "takes a schema here only with the type json_schema")
        if kind != "text":
            response_schema(response_format)
    if tools := body.get("tools"):
        check_tools(tools)
    switches = body.get("chat_template_kwargs", {})
    if not isinstance(switches, dict) or not all(isinstance(value, bool) for value in switches.values()):
        raise RequestError("chat_template_kwargs", "can hold only true and false")

    prompt, count = body.get("prompt"), body.get("n", 1)
    prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    if not isinstance(count, int) or not 0 < count * len(prompts) <= MAX_SEQUENCES:
        raise RequestError("n", f"times the number of prompts should be from 1 to {MAX_SEQUENCES}")
    if (request.seed or 0) + count > 2**63:  # Each answer takes the next seed, and a GPU keeps it in 64 bits.
        raise RequestError("seed", f"plus n should be at most {2**63}")


def check_ending(prompt: list[int], vocabulary: Vocabulary) -> None:
    """vLLM's decoder repeats a prompt that ends in what looks like half a character."""
    pieces = islice(filter(None, map(vocabulary.pieces.__getitem__, reversed(prompt))), _CHARACTER_BYTES)
    if b"".join(reversed(list(pieces))).decode(errors="replace").endswith("\ufffd"):
        raise RequestError("prompt", "ends in U+FFFD or half a character, which only /generate/ can take")


def check_sampling(params: Any, prompt: list[int], vocabulary_size: int) -> None:
    """What is about to reach the engine, however the request spelt it."""
    if params.logprobs is not None and not 0 <= params.logprobs <= MAX_LOGPROBS:
        raise RequestError("logprobs", f"should be from 0 to {MAX_LOGPROBS}")
    if params.prompt_logprobs is not None:
        raise RequestError("echo", "can't be combined with logprobs, as they can exhaust the engine's memory")
    if (params.n - 1) * len(prompt) > MAX_REPEATED_TOKENS:
        raise RequestError("n", f"would repeat the prompt past the limit of {MAX_REPEATED_TOKENS:,} tokens")
    lists = {
        "prompt": (prompt, len(prompt)),
        "logit_bias": (params.logit_bias or (), MAX_LISTED_TOKENS),
        "allowed_token_ids": (params.allowed_token_ids or (), MAX_LISTED_TOKENS),
        "stop_token_ids": (params.all_stop_token_ids, MAX_STOP_TOKENS - 8),  # vLLM adds the model's own.
    }
    for name, (tokens, limit) in lists.items():
        if len(tokens) > limit:
            raise RequestError(name, f"has {len(tokens)} token ids; the limit is {limit}")
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary_size:
            raise RequestError(name, f"has a token id outside the vocabulary of {vocabulary_size}")
    if params.allowed_token_ids and (params.structured_outputs or params.min_tokens):
        raise RequestError("allowed_token_ids", "can't be combined with min_tokens, response_format or tools")
    if params.structured_outputs and (params.min_tokens or params.ignore_eos):
        raise RequestError("min_tokens", "and ignore_eos can't be combined with response_format or tools")
    if params.top_k >= vocabulary_size:  # The worker keeps it in 32 bits.
        params.top_k = 0
