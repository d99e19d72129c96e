"""OpenAI's routes, answered by vLLM's own handlers on our engine. HTTP and RunPod both call this."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import State
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.cli_args import FrontendArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.exceptions import EngineDeadError

from ...core import Engine
from ...prompt import check_fit
from ...request import (
    ALIASES,
    RAW_TEMPLATE,
    EngineError,
    Json,
    Message,
    Request,
    RequestError,
    SpoutError,
    check_size,
    field_error,
    pop_stream,
    with_defaults,
)
from ...stream import ajoin
from . import guard
from .shapes import CHAT, COMPLETIONS, MODELS, Events, Reply, event_stream

_OUR_FIELDS = {*Request.model_fields, *ALIASES} - guard.CHAT_FIELDS - guard.COMPLETION_FIELDS
_MESSAGES = TypeAdapter(list[Message])
# A chat's ids as our own routes would make them, where a caller's text can't become a control token.
_chat_ids: ContextVar[list[int] | None] = ContextVar("chat_ids", default=None)


class _GuardedClient:
    """vLLM's client as its handlers see it: every generation passes our checks on its way in."""

    def __init__(self, engine: Engine) -> None:
        self._model = engine.model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.backend.llm, name)

    def generate(self, prompt: Any, params: Any, *arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
        if ids := _chat_ids.get():
            prompt = tokens_input(ids, cache_salt=prompt.get("cache_salt"))
        elif prompt.get("prompt"):  # vLLM adds a BOS even to text that begins with one.
            prompt = prompt | {"prompt_token_ids": self._model.prompter.without_second_bos(prompt["prompt_token_ids"])}
        guard.check_sampling(params, prompt["prompt_token_ids"], self._model.vocabulary_size)
        guard.check_ending(prompt["prompt_token_ids"], self._model.vocabulary)
        return self._outputs(prompt, params, *arguments, **options)

    async def _outputs(self, *arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
        try:
            async with aclosing(self._model.backend.llm.generate(*arguments, **options)) as outputs:
                async for output in outputs:
                    yield output
        except EngineDeadError:
            raise await self._model.backend.cause_of_death() from None


class OpenAI:
    """Use it on the engine's loop, after `start`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._handlers = State()
        self._served_name: str = engine.model.backend.llm.model_config.served_model_name

    async def start(self) -> "OpenAI":
        model = self._engine.model
        options = FrontendArgs.add_cli_args(FlexibleArgumentParser()).parse_args([])
        config = model.backend.llm.vllm_config
        vars(options).update(
            model=model.name,
            served_model_name=[self._served_name],
            # vLLM takes a value with a brace in it for the template itself, not for a path.
            chat_template=model.prompter.template.source,
            chat_template_content_format="string",
            tool_call_parser=model.tool_parser,
            tool_strict_level="parameter",  # Otherwise even a forced call may ignore its schema.
            enable_auto_tool_choice=bool(model.tool_parser),
            structured_outputs_config=config.structured_outputs_config,
            enable_log_requests=False,
            disable_log_stats=True,
        )
        await init_app_state(_GuardedClient(self._engine), self._handlers, options, ("generate",))
        return self

    async def answer(self, route: str, body: Json, interval: float) -> Json | Events:
        """The response's JSON, or with `stream` its server-sent events."""
        if self._engine.problem:
            raise EngineError(self._engine.problem)
        if route == MODELS:
            return dict((await self._handlers.openai_serving_models.show_available_models()).model_dump())
        if route not in (CHAT, COMPLETIONS):
            raise RequestError("route", f"should be {CHAT}, {COMPLETIONS} or {MODELS}")
        body = guard.without_blanks(body)
        if body.keys() & _OUR_FIELDS:
            return await self._answer_ourselves(body, route == CHAT, interval)
        check_size(body)
        try:
            result = await self._ask_vllm(body, route == CHAT)
        except ValidationError as error:
            raise field_error(error) from None
        except (VLLMClientError, ValueError, TypeError, OverflowError, NotImplementedError) as error:
            raise RequestError(getattr(error, "parameter", None) or "request", str(error)[:500]) from None
        if failure := getattr(result, "error", None):
            blame = failure.param or "request"
            raise RequestError(blame, failure.message) if failure.code < 500 else SpoutError(failure.message)
        return result if isinstance(result, AsyncGenerator) else dict(result.model_dump())

    async def _ask_vllm(self, body: Json, chat: bool) -> Any:
        request, ids = await self._engine.off_loop(lambda: self._prepare(body, chat), len(json.dumps(body)))
        token = _chat_ids.set(ids)
        try:
            if chat:
                return await self._handlers.openai_serving_chat.create_chat_completion(request)
            return await self._handlers.openai_serving_completion.create_completion(request)
        finally:
            _chat_ids.reset(token)

    def _prepare(self, body: Json, chat: bool) -> tuple[Any, list[int] | None]:
        guard.check_body(body, chat)
        if not chat:
            return CompletionRequest.model_validate(body), None
        model = self._engine.model
        try:
            messages = _MESSAGES.validate_python(body.get("messages"))
        except ValidationError as error:
            raise field_error(error, "messages") from None
        if not messages:
            raise RequestError("messages", "is empty")
        tools = body.get("tools") if body.get("tool_choice") != "none" else None
        turns = model.prompter.turns(messages, tools)
        switches = {name: body[name] for name in ("add_generation_prompt", "continue_final_message") if name in body}
        ids = model.prompter.encode(
            model.prompter.render_turns(turns, tools, **body.get("chat_template_kwargs", {}) | switches)
        )
        check_fit(ids, model.backend.context, "messages")
        for call in (call for turn in turns for call in turn.get("tool_calls", [])):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])

        request = ChatCompletionRequest.model_validate(body | {"messages": turns})
        if not request.ignore_eos:
            request.stop_token_ids = [*request.stop_token_ids, *model.known(model.prompter.end_tokens)]
            request.stop = [*Request("-", stop=request.stop).stop, *model.prompter.turn_stops]
        return request, ids

    async def _answer_ourselves(self, body: Json, chat: bool, interval: float) -> Json | Events:
        """vLLM has no healing or mixing, so a request with one of our fields takes our way."""
        fields = {name: value for name, value in body.items() if name not in ("model", "stream_options", "user")}
        if (body.get("model") or self._served_name) != self._served_name:
            raise RequestError("model", f"should be {self._served_name}")
        streamed = pop_stream(fields)
        if fields.get("n") == 1:
            del fields["n"]
        # The route's defaults hold, whichever way a request goes.
        defaults: Json = {"temperature": 1, "top_p": 1, "top_k": 0, "max_new_tokens": 2**31 if chat else 16}
        request = with_defaults(fields, defaults if chat else defaults | {"prompt_template": RAW_TEMPLATE})
        stream = self._engine.stream(request, interval=interval)
        reply = Reply(self._served_name, chat)
        if not streamed:
            return reply.whole(await ajoin(stream))
        return await event_stream(stream, reply.piece, closing="data: [DONE]\n\n")
