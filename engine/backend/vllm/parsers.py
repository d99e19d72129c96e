"""vLLM's tool-call parsers, used as a library."""

from collections.abc import Sequence
from typing import Any

from ...errors import SetupError
from ...limits import Json
from ..protocol import ToolParser

# What a chat template writes around a call tells the family. The first match wins.
_FAMILIES = {
    "[TOOL_CALLS]": "mistral",
    "<function=": "qwen3_xml",
    "<arg_key>": "glm45",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "<|start_header_id|>": "llama3_json",
}
# For each parser, the markers that begin a call anywhere, and the characters that begin one at the answer's start.
_BEGINNINGS = {
    "mistral": (["[TOOL_CALLS]"], ("[",)),
    "qwen3_xml": (["<tool_call>", "<function="], ()),
    "glm45": (["<tool_call>"], ()),
    "granite": (["<|tool_call|>", "<tool_call>"], ("[",)),
    "hermes": (["<tool_call>"], ()),
    "llama3_json": (["<|python_tag|>", '{"name"'], ("{",)),
}
# Where vLLM's other parsers keep their marker, if they have one.
_MARKER_ATTRIBUTES = ("tool_calls_start_token", "tool_call_start_token")


def choose_parser(template_source: str, template_takes_tools: bool, setting: str | None) -> str | None:
    """The name of vLLM's parser for this model's tool calls, if it is known."""
    if setting:
        from vllm.tool_parsers import ToolParserManager

        if setting not in (known := ToolParserManager.list_registered()):
            raise SetupError(f"SPOUT_TOOL_PARSER: {setting} is not one of {', '.join(known)}")
        return setting
    if not template_takes_tools:
        return "hermes"  # The form that ChatTemplate asks such models to use.
    return next((parser for sign, parser in _FAMILIES.items() if sign in template_source), None)


def load_parser(name: str | None, tokenizer: Any) -> ToolParser | None:
    return _VllmParser(name, tokenizer) if name else None


def _parser_class(name: str) -> Any:
    from vllm.tool_parsers import ToolParserManager

    return ToolParserManager.get_tool_parser(name)


class _VllmParser:
    def __init__(self, name: str, tokenizer: Any) -> None:
        self._name, self._tokenizer = name, tokenizer
        self.markers: Sequence[str]
        self.openings: tuple[str, ...]
        if name in _BEGINNINGS:
            self.markers, self.openings = _BEGINNINGS[name]
        else:
            parser = _parser_class(name)(tokenizer)
            self.markers = [marker for key in _MARKER_ATTRIBUTES if (marker := getattr(parser, key, None))]
            self.openings = () if self.markers else ("",)  # With no marker to go by, any answer may be a call.

    def parse(self, text: str, tools: list[Json]) -> tuple[str, list[tuple[str, str]]]:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")  # The form that parsers take.
        found = _parser_class(self._name)(self._tokenizer, request.tools).extract_tool_calls(text, request)
        if not found.tools_called:
            return text, []
        return found.content or "", [(call.function.name, call.function.arguments) for call in found.tool_calls]
