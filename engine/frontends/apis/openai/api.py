"""OpenAI's routes, and the two that vLLM adds for tokens. HTTP and RunPod both call this."""

import json
import time
from collections.abc import Callable
from functools import partial

from pydantic import TypeAdapter, ValidationError

from ....core import Engine
from ....request.errors import EngineError, RequestError
from ....request.fields import TokenId, field_error
from ....request.types import Json
from ....runtime.stream import ajoin
from .calls import CompletionCall, check_model, read_call
from .events import choice_events
from .shapes import CHAT, COMPLETIONS, DONE, MODELS, Events, Reply

TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
_TOKENS = TypeAdapter(list[TokenId])


class OpenAI:
    """Use it on the engine's loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._name = engine.settings.public_name
        self._accepted = engine.settings.served_name or self._name
        self._created = int(time.time())

    async def answer(
        self,
        route: str,
        body: Json,
        interval: float,
        size: int | None = None,
        on_ignored: Callable[[list[str]], object] = lambda _: None,
    ) -> Json | Events:
        """The response's JSON, or with `stream` its server-sent events. `size` is the body's, in bytes."""
        engine = self._engine
        if engine.problem:
            raise EngineError(engine.problem)
        if route == MODELS:
            return {"object": "list", "data": list(self._model_cards().values())}
        if route.startswith(f"{MODELS}/"):
            cards = self._model_cards()
            if (name := route.removeprefix(f"{MODELS}/")) not in cards:
                check_model(name, self._accepted)
            return cards.get(name) or cards[self._name] | {"id": name or self._name}
        size = len(json.dumps(body)) if size is None else size
        if route == DETOKENIZE:
            return await engine.run_in_thread(partial(self._detokenize, body), size)
        if route not in (CHAT, COMPLETIONS, TOKENIZE):
            routes = f"{CHAT}, {COMPLETIONS}, /v1/responses, /v1/messages, {MODELS}, {TOKENIZE} or {DETOKENIZE}"
            raise RequestError("route", f"should be {routes}")
        if route == TOKENIZE and body.get("prompt") == "":  # No `Request` has an empty prompt.
            return self._tokenized(engine.info.empty_prompt(body.get("add_special_tokens") is not False), True)
        chat = route == CHAT or (route == TOKENIZE and bool(body.get("messages")))
        read = partial(read_call, body, chat, self._accepted, engine.info.offers_adapter, engine.settings.defaults)
        call = await engine.run_in_thread(read, size)
        on_ignored(call.ignored)
        if route == TOKENIZE:
            return await self._tokenize(call, size)
        return await self._complete(call, chat, interval, size)

    async def _complete(self, call: CompletionCall, chat: bool, interval: float, size: int) -> Json | Events:
        engine, options = self._engine, call.options
        echoes = (
            await engine.run_in_thread(partial(self._prompt_texts, call), size) if options.echo and not chat else []
        )
        reply = Reply(call.requests[0].lora or options.model or self._name, chat, call, echoes)
        streams = engine.stream_choices(call.requests, options.n, interval=interval)
        if options.stream:
            return await choice_events(streams, reply.piece, reply.closing, DONE)
        # The first one that is unfinished is always being read, so a caller who leaves cancels them all.
        answers = [await ajoin(stream) for stream in streams]
        if call.requests[0].wants_token_details:
            return await engine.run_in_thread(partial(reply.whole, *answers), 0)
        return reply.whole(*answers)

    def _prompt_texts(self, call: CompletionCall) -> list[str]:
        for request in call.requests:
            self._engine.info.check_token_ids("prompt", request.prompt_token_ids or ())
        return [
            request.prompt or self._engine.detokenize(request.prompt_token_ids or (), request.skip_special_tokens)
            for request in call.requests
        ]

    def _model_cards(self) -> dict[str, Json]:
        card, info = self._model_card(), self._engine.info
        names = [name for name in info.adapters if name != info.default_adapter]
        return {self._name: card} | {name: card | {"id": name, "root": name, "parent": self._name} for name in names}

    def _model_card(self) -> Json:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "spout"}
        return card | {
            "root": self._engine.info.name,
            "parent": None,
            "max_model_len": self._engine.info.context,
            "permission": [],
        }

    async def _tokenize(self, call: CompletionCall, size: int) -> Json:
        if len(call.requests) > 1 or call.requests[0].prompt_token_ids:
            raise RequestError("prompt", "should be one string")
        tokens = await self._engine.tokenize_on_loop(call.requests[0])
        return await self._engine.run_in_thread(partial(self._tokenized, tokens, call.options.return_token_strs), size)

    def _tokenized(self, tokens: list[int], with_strings: bool) -> Json:
        strings = self._engine.info.token_strings(tokens) if with_strings else None
        return {
            "count": len(tokens),
            "max_model_len": self._engine.info.context,
            "tokens": tokens,
            "token_strs": strings,
        }

    def _detokenize(self, body: Json) -> Json:
        if not self._engine.info.offers_adapter(str(body.get("model"))):
            check_model(body.get("model"), self._accepted)
        try:
            return {"prompt": self._engine.detokenize(_TOKENS.validate_python(body.get("tokens")))}
        except ValidationError as error:
            raise field_error(error, "tokens") from None
