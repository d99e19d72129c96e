"""How a model marks its thinking: from its chat template, or from one of vLLM's reasoning parsers.

Only a parser's markers are used. vLLM's streaming parsers read the whole answer again for each token.
"""

import re
from typing import Any

from ...errors import SetupError
from ..protocol import ThinkingFormat

OFF = "none"
HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>", channels=True
)
# Families whose markers are not a pair of tags like <think>. A template belongs to the first whose markers it has.
FAMILIES = (
    HARMONY,
    ThinkingFormat("<|think|>", "<|end|>", "<|begin|>assistant", "<|content|>"),  # Solar Open
    ThinkingFormat("<|content_thinking|>", "<|end_message|>", "<|message_model|>", "<|content_text|>"),  # Inkling
    ThinkingFormat("<|START_THINKING|>", "<|END_THINKING|>", answer="<|START_RESPONSE|>"),  # Command
    ThinkingFormat("<|START_THINKING|>", "<|END_THINKING|>", answer="<|START_TEXT|>"),
    ThinkingFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ThinkingFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ThinkingFormat("[THINK]", "[/THINK]"),  # Mistral
)
_TAG = re.compile(r"</?((?:\w+[:|])?think)>")


def choose_thinking_format(template_source: str, tokenizer: Any, setting: str | None) -> ThinkingFormat | None:
    """None for a model that is not known to think."""
    if setting == OFF:
        return None
    # A model goes on thinking in its own way when SPOUT_TEMPLATE replaces its template.
    found = _from_template(template_source) or _from_template(str(tokenizer.chat_template))
    if not setting:
        return found
    if setting == "openai_gptoss":
        return HARMONY
    start, end = _parser_markers(setting, tokenizer)
    # A parser knows only the two markers, and not what the family writes between the thinking and the answer.
    same = (known for known in (found, *FAMILIES) if known and known.start.startswith(start) and known.end == end)
    return next(same, ThinkingFormat(start, end))


def _from_template(source: str) -> ThinkingFormat | None:
    for family in FAMILIES:
        if all(marker in source for marker in (family.start, family.end, family.answer)):
            return family
    return ThinkingFormat(f"<{tag[1]}>", f"</{tag[1]}>") if (tag := _TAG.search(source)) else None


def _parser_markers(name: str, tokenizer: Any) -> tuple[str, str]:
    from vllm.reasoning import ReasoningParserManager

    if name not in (known := ReasoningParserManager.list_registered()):
        raise SetupError(f"SPOUT_REASONING_PARSER: {name} is not one of {', '.join([OFF, *known])}")
    try:
        # Some parsers have no markers unless the template is told to think.
        switches = {"enable_thinking": True, "thinking": True}
        parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer, chat_template_kwargs=switches)
    except (RuntimeError, ValueError, KeyError) as error:
        raise SetupError(f"SPOUT_REASONING_PARSER: {name} doesn't suit this model's tokenizer: {error}") from None
    if not (parser.reasoning_start_str and parser.reasoning_end_str):
        raise SetupError(f"SPOUT_REASONING_PARSER: {name} doesn't say which markers enclose the thinking")
    return parser.reasoning_start_str, parser.reasoning_end_str
