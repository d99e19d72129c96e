"""What goes in and what comes out, with the defaults and limits that every front end shares."""

import json
import re
import secrets
from collections.abc import Mapping, Sized
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

MAX_TEXT_BYTES = 4 * 2**20
MAX_MESSAGES = 10_000
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 250_000
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 64 * 2**10
# A grammar spells counts such as `maxItems` out, so a few bytes of schema could cost the engine gigabytes.
MAX_SCHEMA_COUNT = 4096
# JSON's escapes triple the size of most scripts, so a body may be larger than its text.
MAX_BODY_BYTES = 4 * MAX_TEXT_BYTES
RAW_TEMPLATE = "{prompt}"
ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "stop_sequences": "stop"}

Json = dict[str, Any]

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


class SpoutError(Exception):
    """An error whose message is written for the user."""


class RequestError(SpoutError):
    """The request can't be served; `field` names the part at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class SetupError(SpoutError):
    """The engine can't start with these settings or weights."""


class EngineError(SpoutError):
    """The engine died, stalled or was closed."""


def parse_json(text: str | bytes, field: str) -> Any:
    """Parse a caller's JSON, blaming `field` if it isn't any."""
    if len(text) > MAX_JSON_VALUES:  # Millions of tiny values would take seconds, and far more memory, to build.
        data = text.encode(errors="replace") if isinstance(text, str) else text
        frame = _JSON_STRING.sub(b"", data, count=2 * MAX_JSON_VALUES)
        if frame.count(b",") > MAX_JSON_VALUES or frame.count(b"[") + frame.count(b"{") > MAX_JSON_VALUES:
            raise RequestError(field, f"is past the limit of {MAX_JSON_VALUES:,} values")
    try:
        return json.loads(text)
    except RecursionError:
        raise RequestError(field, f"nests deeper than the limit of {MAX_JSON_DEPTH} levels") from None
    except ValueError as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None


def check_body_size(data: Sized, field: str) -> None:
    if len(data) > MAX_BODY_BYTES:
        raise RequestError(field, f"is past the limit of {MAX_BODY_BYTES // 2**20} MiB")


def check_size(fields: Mapping[str, Any]) -> None:
    """Refuse input past the limits, in time that the limits bound."""
    text_bytes = values = 0
    for field, value in fields.items():
        if field in ("messages", "history") and isinstance(value, list) and len(value) > MAX_MESSAGES:
            raise RequestError(field, f"has {len(value):,} items; the limit is {MAX_MESSAGES:,}")
        pending = [(value, 1), (field, 1)]
        while pending:
            item, depth = pending.pop()
            if isinstance(item, str):
                try:
                    text_bytes += len(item[: MAX_TEXT_BYTES + 1].encode())
                except UnicodeEncodeError:
                    raise RequestError(ascii(field)[1:-1], "is not valid Unicode: it has a lone surrogate") from None
                if text_bytes > MAX_TEXT_BYTES:
                    raise RequestError(field[:64], "takes the request past the limit of 4 MiB of text")
            elif isinstance(item, dict | list | tuple):
                values += len(item)
                if depth > MAX_JSON_DEPTH:
                    raise RequestError(field, f"nests deeper than the limit of {MAX_JSON_DEPTH} levels")
                if values > MAX_JSON_VALUES:
                    raise RequestError(field, f"takes the request past the limit of {MAX_JSON_VALUES:,} values")
                children = [*item, *item.values()] if isinstance(item, dict) else item
                pending.extend((child, depth + 1) for child in children)


def field_error(error: ValidationError, *within: str, spelling: Mapping[str, str] | None = None) -> RequestError:
    """pydantic's first complaint, under the name that the caller used."""
    first = error.errors()[0]
    name, *path = [*within, *map(str, first["loc"])] or ["request"]
    problem = "is not a request field" if first["type"] == "extra_forbidden" and not path else first["msg"]
    field = ".".join([(spelling or {}).get(name, name), *path])
    return RequestError(field[:200], problem.removeprefix("Value error, ").removeprefix("Input "))


def pop_stream(body: Json) -> bool:
    """Take out `stream`, which is the route's business and no field of a `Request`."""
    if not isinstance(streamed := body.pop("stream", None), bool | None):
        raise RequestError("stream", "should be true or false")
    return bool(streamed)


def settle_seed(seed: int | None) -> int:
    return secrets.randbelow(2**31) if seed is None or seed < 0 else seed


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Function(BaseModel):
    """A function that the model may call."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(BaseModel):
    """An entry of OpenAI's `tools`."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["function"] = "function"
    function: Function


class FunctionCall(BaseModel):
    """A function's name, and its arguments as JSON text."""

    name: str
    arguments: str


class ToolCall(BaseModel):
    """A call that the model made, in OpenAI's form."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    """One turn of a conversation, in OpenAI's form."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _join_parts(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # Clients send an answer back whole, with its empty `refusal` and `annotations`.
        if unknown := [name for name, value in data.items() if value and name not in cls.model_fields]:
            raise ValueError(f"has {str(unknown[0])[:64]}, which is not a field of a message")
        content = data.get("content")
        if content is None and not data.get("tool_calls"):
            raise ValueError("needs content")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise ValueError("content can hold only text parts")
            content = "\n".join(part["text"] for part in content)
        return {**data, "content": "" if content is None else content}

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


class Request(BaseModel):
    """One generation. Bad fields raise `RequestError`; `None` means the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    prompt: str = Field("", description="The text to answer or continue. This or messages is needed.")
    max_new_tokens: Integer = Field(512, ge=1, description="The most tokens to write, clamped to the context.")
    temperature: Number = Field(0.8, ge=0, le=2, description="Randomness. 0 is greedy.")
    top_p: Number = Field(0.95, gt=0, le=1, description="Sample from the likeliest tokens that add up to this.")
    top_k: Integer = Field(50, ge=-1, description="Sample from this many tokens. 0 or -1 is off.")
    presence_penalty: Number = Field(0, ge=-2, le=2, description="Penalty on tokens that the answer already has.")
    frequency_penalty: Number = Field(0, ge=-2, le=2, description="Penalty for each time the answer has a token.")
    prompt_template: str | None = Field(
        None, description="Text with {prompt} and optionally {system_prompt}, in place of the chat template."
    )
    system_prompt: str | None = Field(None, description="Instructions that come before the conversation.")
    messages: list[Message] | None = Field(None, description="A conversation, as OpenAI-style roles and contents.")
    truncate_history: bool = Field(False, description="Drop the oldest turns until the prompt fits.")
    min_tokens: Integer = Field(0, ge=0, description="Hold off the end token for this many tokens.")
    min_p: Number = Field(0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: Number = Field(1, ge=0.01, le=10, description="Penalty on tokens in the prompt or answer.")
    stop: list[StopString] = Field([], max_length=MAX_STOPS, description="Strings that end the answer, unsent.")
    seed: Integer | None = Field(None, ge=-1, le=2**63 - 1, description="Repeats an answer. Unset or -1 is random.")
    token_healing: bool = Field(False, description="Let the model choose the prompt's last token again.")
    mix_prompt: str | None = Field(None, description="The second prompt of a mix.")
    mix_system_prompt: str | None = Field(None, description="The second system prompt of a mix.")
    mix_alpha: Number = Field(0.5, ge=-10, le=10, description="The weight of the second prompt of a mix.")
    response_format: Json | None = Field(None, description="Constrains the answer to JSON, as in OpenAI's API.")
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS, description="Functions that the model may call.")
    tool_choice: str | Json | None = Field(None, description="auto, none, required, or the function to call.")

    def __init__(self, /, prompt: Any = None, **fields: Any) -> None:
        fields = {name: value for name, value in {"prompt": prompt, **fields}.items() if value is not None}
        check_size(fields)
        spelling = _resolve_aliases(fields)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise field_error(error, spelling=spelling) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _choice_as_json(cls, choice: Any) -> Any:
        """A command line can give the object only as text. No function's name begins with a brace."""
        if isinstance(choice, str) and choice.lstrip().startswith("{"):
            choice = parse_json(choice, "tool_choice")
            check_size({"tool_choice": choice})
        return choice

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if not self.prompt and not self.messages:
            raise RequestError("prompt", "is empty; give a prompt or messages")
        if self.min_tokens > self.max_new_tokens:
            raise RequestError("min_tokens", f"is {self.min_tokens}, above max_new_tokens of {self.max_new_tokens}")
        if not self.mixes and self.mix_alpha != Request.model_fields["mix_alpha"].default:
            raise RequestError("mix_alpha", "needs mix_prompt or mix_system_prompt")
        if self.prompt_template:
            if "{prompt}" not in self.prompt_template:
                raise RequestError("prompt_template", "has no {prompt}, so the prompt would be lost")
            for name in ("system_prompt", "mix_system_prompt"):
                if getattr(self, name) and "{system_prompt}" not in self.prompt_template:
                    raise RequestError(name, "would be lost, as prompt_template has no {system_prompt}")
            self._refuse_with("prompt_template", "messages", "tools")
        if self.wants_json or self.offers_tools:
            constraint = "response_format" if self.wants_json else "tools"
            self._refuse_with(constraint, "token_healing", "min_tokens")
            if self.mixes:
                raise RequestError(constraint, "can't be combined with mix_prompt or mix_system_prompt")
            if self.wants_json and self.offers_tools:
                raise RequestError("response_format", "can't be combined with tools, unless tool_choice is none")
        return self

    def _refuse_with(self, field: str, *others: str) -> None:
        for other in others:
            if getattr(self, other):
                raise RequestError(other, f"can't be combined with {field}")

    @property
    def characters(self) -> int:
        """Roughly how much text there is to tokenise."""
        texts = (self.prompt, self.system_prompt, self.mix_prompt, self.mix_system_prompt)
        size = sum(len(text or "") for text in texts) + sum(len(str(tool)) for tool in self.tools or [])
        size += sum(len(message.content) + len(str(message.tool_calls or "")) for message in self.messages or [])
        template = self.prompt_template or ""
        return len(template) + size * max(1, template.count("prompt}"))

    @property
    def mixes(self) -> bool:
        return self.mix_prompt is not None or self.mix_system_prompt is not None

    @property
    def wants_json(self) -> bool:
        return bool(self.response_format) and self.response_format != {"type": "text"}

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def offered_tools(self) -> list[Json]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools or [] if self.offers_tools]


def _resolve_aliases(fields: Json) -> dict[str, str]:
    """Move aliases to their fields, and return the name that the caller used for each."""
    spelling: dict[str, str] = {}
    for alias, name in ALIASES.items():
        if alias not in fields:
            continue
        value = fields.pop(alias)
        if alias == "stop_sequences" and isinstance(value, str):
            value = [stop for stop in value.split(",", MAX_STOPS + 1) if stop]
        if value == []:
            continue
        given = fields.get(name, [])
        if given not in (value, [], "") and [given] != value:
            raise RequestError(alias, f"differs from {spelling.get(name, name)}; give only one of them")
        fields[name], spelling[name] = value, alias
    return spelling


def with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> Request:
    """Build a request for a front end that has defaults of its own, which aliases override too."""
    given = {name: value for name, value in fields.items() if value is not None}
    named = {ALIASES.get(name, name) for name in given}
    return Request(**given, **{name: value for name, value in defaults.items() if ALIASES.get(name, name) not in named})


@dataclass(frozen=True, slots=True)
class Summary:
    """How a generation ended. Times are in seconds."""

    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    seed: int
    time_to_first_token: float
    tokens_per_second: float
    dropped_messages: int = 0


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of an answer. Only the last has a summary or tool calls, and only its text can be empty."""

    text: str
    summary: Summary | None = None
    tool_calls: tuple[ToolCall, ...] = ()

    def to_json(self, text_key: str = "text") -> Json:
        record: Json = {text_key: self.text}
        if self.tool_calls:
            record["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return record | asdict(self.summary) if self.summary else record

    def __str__(self) -> str:
        """The chunk for a front end that carries only text: tool calls follow as a JSON array."""
        return self.text + json.dumps(self.to_json()["tool_calls"]) if self.tool_calls else self.text
