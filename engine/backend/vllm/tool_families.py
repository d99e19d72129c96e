"""For each of vLLM's tool parsers, how its family's calls begin and end. The parsers don't say so in any one way."""

from typing import Any, NamedTuple

from ...request.types import Json


class Family(NamedTuple):
    markers: tuple[str, ...] = ()
    """A call begins with one of these, anywhere in the answer."""
    openings: tuple[str, ...] = ()
    """An answer that begins with one of these may be a call too."""
    closer: str = ""
    """The text that ends a complete call. It is set only where vLLM's parser would also accept a truncated one."""
    token: str = ""
    """A token that only this family's vocabulary has. It is given where another family has the same syntax."""


# The closer of a call that is JSON. Such a call is whole once its braces match.
BRACE = "}"
# The opening of a family that wraps plain text in tags too, so that the parser must see every answer whole.
WHOLE_ANSWER = ("",)

_HERMES = Family(("<tool_call>",))
_QWEN_XML = Family(("<tool_call>", "<function="), closer="</function>")
_GLM = Family(("<tool_call>",), closer="</tool_call>")
LLAMA = Family(("<|python_tag|>", '{"name"'), ("{",))
_DEEPSEEK = Family(("<｜tool▁calls▁begin｜>",))
COHERE = Family(("<|START_ACTION|>",))
_HUNYUAN = Family(("<tool_calls>", "<tool_calls:"), closer="</tool_call")
_ZAYA = Family(("<zyphra_tool_call>", "<function="), closer="</function>")
_MUSE = Family(openings=WHOLE_ANSWER, token="<|eom|>")

# Where several read the same call, the first that the installed vLLM has is chosen.
FAMILIES = {
    "hermes": _HERMES,
    "qwen3_xml": _QWEN_XML,
    "glm45": _GLM,
    "mistral": Family(("[TOOL_CALLS]",), ("[",), BRACE),
    "granite": Family(("<|tool_call|>", "<tool_call>"), ("[",), BRACE),
    "granite-20b-fc": Family(("<function_call>",)),
    "llama3_json": LLAMA,
    "llama4_pythonic": Family(("<|python_start|>",), ("[",), token="<|python_start|>"),
    "pythonic": Family(openings=("[",)),
    "xlam": Family(("<tool_call>", "[TOOL_CALLS]"), ("[", "```")),
    "apertus": Family(("<|tools_prefix|>",), closer=BRACE),
    "cohere_command3": COHERE,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": Family(("<｜DSML｜function_calls>", "<｜DSML｜invoke"), closer="</｜DSML｜invoke>"),
    "deepseek_v4": Family(("<｜DSML｜tool", "<｜DSML｜invoke"), closer="</｜DSML｜invoke>"),
    "deepseek_v41": Family(("<｜DSML｜ calls>", "<｜DSML｜ invoke"), closer="</｜DSML｜ invoke>"),
    "dots": Family(("<dots_function_call>",)),
    "ergo": Family(("<ctrl3>",), closer="<ctrl4>"),
    "functiongemma": Family(("<start_function_call>",), closer="<end_function_call>"),
    "gemma4": Family(("<|tool_call>",), closer="<tool_call|>"),
    "gigachat3": Family(("<|function_call|>", "function call<|role_sep|>")),
    "jamba": Family(("<tool_calls>",)),
    "hunyuan_a13b": Family(("<tool_calls>",)),
    "hy_v3": _HUNYUAN,
    "hy_v4": _HUNYUAN,
    "internlm": Family(("<|action_start|>",)),
    "k2_horizon": Family(("<ifm|tool_calls>", "<ifm|tool_call>")),
    "kimi_k2": Family(("<|tool_calls_section_begin|>",), closer="<|tool_call_end|>"),
    "lfm2": Family(("<|tool_call_start|>",)),
    "longcat": Family(("<longcat_tool_call>",)),
    "minicpm5": Family(("<function ", "<functionĠ"), closer="</function>"),
    "minimax_m2": Family(("<minimax:tool_call>", "<invoke name="), closer="</invoke>"),
    "minimax_m3": Family(("]<]minimax[>[<tool_call>",), closer="</invoke>"),
    "olmo3": Family(("<function_calls>",)),
    "phi4_mini_json": Family(("functools[",)),
    "plamo3": Family(("<|plamo:begin_tool_requests:plamo|>",), closer="<|plamo:end_tool_request:plamo|>"),
    "seed_oss": Family(("<seed:tool_call>", "<function="), closer="</function>"),
    "step3": Family(("<｜tool_calls_begin｜>",)),
    "zaya": _ZAYA,
    "inkling": Family(("<|content_invoke_tool_json|>",), WHOLE_ANSWER, BRACE, "<|content_invoke_tool_json|>"),
    "kimi_k3": Family(openings=WHOLE_ANSWER, token="<|open|>"),
    "muse_glimmer": _MUSE,
    # These share the syntax of a parser above, so only SPOUT_TOOL_PARSER selects them.
    "cohere_command4": COHERE,
    "ernie45": _HERMES,
    "granite4": _HERMES,
    "qwen3_json": _HERMES,
    "ripple": Family(("<tool_call>",), closer=BRACE),
    "granite_toolcall_parser": _QWEN_XML,
    "mimo": _QWEN_XML,
    "qwen4": Family(("<tool_call>",), closer="</function>"),  # A bare <function= is text to it.
    "qwen3_coder": _QWEN_XML,
    "step3p5": _QWEN_XML,
    "step5": _QWEN_XML,
    "glm47": _GLM,
    "ling3": _GLM,
    "poolside_v1": _GLM,
    "llama4_json": LLAMA,
    "muse": _MUSE,
    "musespark": _MUSE,
    "zaya_xml": _ZAYA,
}
# This parser has no syntax of its own. It follows the `response_template` in the tokenizer's configuration.
DESCRIBED = "beam"
# vLLM registers these names, but only its own server can parse with them.
PLACEHOLDERS = ("hf", "openai")


def described_family(tokenizer: Any) -> Family:
    """A `response_template` may mark calls with a regex, which streaming can't match, so the whole answer is held."""
    calls = described_field(tokenizer, "tool_calls")
    closer = calls.get("close")
    # Truncated JSON fails to parse, but any other format needs its closing tag checked.
    needs_closer = isinstance(closer, str) and calls.get("content") != "json"
    return Family(openings=WHOLE_ANSWER, closer=str(closer) if needs_closer else "")


def described_field(tokenizer: Any, name: str) -> Json:
    """How the tokenizer's `response_template` describes one part of a reply. Empty if it doesn't."""
    found = getattr(tokenizer, "response_template", None)
    for key in ("fields", name):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}
