"""How a model marks its thinking: from its chat template, or from one of vLLM's reasoning parsers.

Only a parser's markers are used. vLLM's streaming parsers read the whole answer again for each token.
"""

import re
from contextlib import suppress
from typing import Any

from ...request.errors import SetupError
from ..protocol import ThinkingFormat
from .tool_families import DESCRIBED, described_field

OFF = "none"
HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>", channels=True
)
MUSE = ThinkingFormat(" to=self<|message|>", "<|eom|>", "<|start|>assistant", " to=user<|message|>")
# These parsers recognise thinking by a message's header, so they have no start and end markers to read.
_BY_PARSER = {"openai_gptoss": HARMONY, "muse": MUSE, "musespark": MUSE, "muse_glimmer": MUSE}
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
    ThinkingFormat("<ctrl1>", "<ctrl2>"),  # Ergo
)
_TAG = re.compile(r"</?((?:\w+[:|])?think)>")


def choose_thinking_format(template_source: str, tokenizer: Any, setting: str | None) -> ThinkingFormat | None:
    """None for a model that is not known to think."""
    if setting == OFF:
        return None
    # A model goes on thinking in its own way when SPOUT_TEMPLATE replaces its template.
    found = _from_template(template_source) or _from_template(str(tokenizer.chat_template))
    if not setting:
        return found or _from_description(tokenizer)
    if setting in _BY_PARSER:
        return _BY_PARSER[setting]
    if setting == DESCRIBED:
        return _described(tokenizer)
    start, end = _parser_markers(setting, tokenizer)
    # A parser knows only the two markers, and not what the family writes between the thinking and the answer.
    same = (known for known in (found, *FAMILIES) if known and known.start.startswith(start) and known.end == end)
    return next(same, ThinkingFormat(start, end))


def _from_template(source: str) -> ThinkingFormat | None:
    for family in FAMILIES:
        if all(marker in source for marker in (family.start, family.end, family.answer)):
            return family
    if MUSE.start in source and MUSE.end in source:  # Its templates put the answer's header together from pieces.
        return MUSE
    return ThinkingFormat(f"<{tag[1]}>", f"</{tag[1]}>") if (tag := _TAG.search(source)) else None


def _from_description(tokenizer: Any) -> ThinkingFormat | None:
    if described_field(tokenizer, "reasoning_content") or described_field(tokenizer, "thinking"):
        with suppress(SetupError):  # This vLLM lacks the parser, or the markers are patterns.
            return _described(tokenizer)
    return None


def _described(tokenizer: Any) -> ThinkingFormat:
    """From the `response_template` in the tokenizer's configuration."""
    header = described_field(tokenizer, "content").get("open")
    start, end = _parser_markers(DESCRIBED, tokenizer)
    return ThinkingFormat(start, end, answer=header if isinstance(header, str) else "")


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
    # Ripple's parser counts the line break after a marker as part of it.
    return parser.reasoning_start_str.strip(), parser.reasoning_end_str.strip()
