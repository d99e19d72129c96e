"""A model's chat template: what it accepts, how its turns end, and conversations reshaped to suit it."""

import json
from contextlib import suppress
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from ..errors import RequestError, SetupError
from ..limits import Json, check_size
from ..messages import Message

_PACKAGE = Path(__file__).parents[1]
# The wheel has the templates inside the package; a checkout has them beside it.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"

_TOOLS_TURN = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    'To call one, write <tool_call>{{"name": "its name", "arguments": {{its arguments}}}}</tool_call>'
)


def load_template(name: str) -> str:
    bundled = {path.stem: path for path in TEMPLATES.glob("*.jinja")}
    try:
        return bundled.get(name, Path(name).expanduser()).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"SPOUT_TEMPLATE: {name} is neither one of {', '.join(sorted(bundled))} nor a UTF-8 file ({error})"
        ) from None


def _turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


class ChatTemplate:
    """Templates declare nothing about themselves, so each trait is found by rendering a sample."""

    def __init__(self, tokenizer: Any, name: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.source: str = (
            tokenizer.get_chat_template() if tokenizer.chat_template and not name else load_template(name or "chatml")
        )
        question, answer = _turn("user", "@question"), _turn("assistant", "@answer")
        try:
            self.sample = self.render([question, answer], add_generation_prompt=False)
        except RequestError as error:
            raise SetupError(f"SPOUT_TEMPLATE: {error.problem}") from None
        if "@question" not in self.sample:
            raise SetupError("SPOUT_TEMPLATE: the chat template never writes its messages. It must be a Jinja one.")
        self.turn_end = self.sample.partition("@answer")[2].strip()
        # Some templates put a space between the generation prompt and an answer.
        lead = self.sample.partition("@answer")[0].removeprefix(self.render([question]))
        self.answer_lead = lead if lead.isspace() else ""
        system = _turn("system", "@system")
        self._takes_system = self._keeps("@system", [system, question])
        self._takes_late_system = self._keeps("@system", [question, answer, system, question])
        self._takes_repeats = self._keeps("@again", [question, _turn("user", "@again")])
        tool = {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        self.takes_tools = self._keeps("sample_tool", [question], [{"type": "function", "function": tool}])

    def render(self, turns: list[Json], tools: list[Json] | None = None, **variables: Any) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns,
                tools=tools or None,
                chat_template=self.source,
                tokenize=False,
                **{"add_generation_prompt": True} | variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError("messages", f"the chat template failed: {error}") from None
        return text

    def adapt(self, messages: list[Message], tools: list[Json] | None = None) -> list[Json]:
        """Turn what this template would reject or drop into turns that it takes."""
        turns = [self._adapt_message(message) for message in messages]
        if tools and not self.takes_tools:
            turns.insert(0, _turn("system", _TOOLS_TURN.format("\n".join(map(_dumps, tools)))))
        if not (self._takes_system and self._takes_late_system):
            opening = list(takewhile(lambda turn: self._takes_system and turn["role"] == "system", turns))
            later = turns[len(opening) :]
            turns = opening + [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in later]
        repeats_fold = not (self._takes_repeats and self._takes_system)
        folded: list[Json] = []
        for role, run in groupby(turns, key=lambda turn: turn["role"]):
            group = list(run)
            leads = role == "system" and not folded
            only_text = role != "tool" and not any("tool_calls" in turn for turn in group)
            if len(group) > 1 and (leads or repeats_fold) and only_text:
                group = [_turn(role, "\n\n".join(turn["content"] for turn in group))]
            folded += group
        return folded

    def _adapt_message(self, message: Message) -> Json:
        role = "system" if message.is_system else message.role
        if not message.tool_calls and role != "tool":
            return _turn(role, message.content) | ({"name": message.name} if message.name else {})
        turn = message.model_dump(exclude_none=True)
        for call in turn.get("tool_calls", []):
            with suppress(ValueError, RecursionError):  # Templates want an object where OpenAI has JSON text.
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        check_size({"messages": turn})  # The arguments were only text when the request was checked.
        if self.takes_tools:
            return turn
        if role == "tool":
            return _turn("user", f"<tool_response>{message.content}</tool_response>")
        calls = (f"<tool_call>{_dumps(call['function'])}</tool_call>" for call in turn["tool_calls"])
        return _turn(role, message.content + "\n".join(calls))

    def _keeps(self, text: str, turns: list[Json], tools: list[Json] | None = None) -> bool:
        try:
            return text in self.render(turns, tools)
        except RequestError:
            return False


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
