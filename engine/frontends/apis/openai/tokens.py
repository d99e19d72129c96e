"""/tokenize, /detokenize and the /render routes, as on vLLM's server."""

from functools import partial

from pydantic import TypeAdapter, ValidationError

from ....core import Engine
from ....request.errors import RequestError
from ....request.fields import TokenId, field_error
from ....request.types import Json
from ..calls import ApiCall, check_model

_TOKENS = TypeAdapter(list[TokenId])


async def tokenize(call: ApiCall) -> Json:
    engine, body = call.engine, call.body
    if body.get("prompt") == "":  # `Request` would refuse an empty prompt, which vLLM's server takes here.
        return _tokenized(engine, engine.info.empty_prompt(body.get("add_special_tokens") is not False), True)
    completion = await call.read(chat=bool(body.get("messages")))
    if len(completion.requests) > 1 or completion.requests[0].prompt_token_ids:
        raise RequestError("prompt", "should be one string")
    tokens = await engine.tokenize_on_loop(completion.requests[0])
    shape = partial(_tokenized, engine, tokens, completion.options.return_token_strs)
    return await engine.run_in_thread(shape, call.size)


async def render(call: ApiCall, chat: bool) -> Json:
    """Of several prompts, only the first is rendered. The router then chooses by load alone."""
    return {"token_ids": await call.engine.tokenize_on_loop((await call.read(chat)).requests[0])}


def _tokenized(engine: Engine, tokens: list[int], with_strings: bool) -> Json:
    strings = engine.info.token_strings(tokens) if with_strings else None
    return {"count": len(tokens), "max_model_len": engine.info.context, "tokens": tokens, "token_strs": strings}


async def detokenize(call: ApiCall) -> Json:
    engine, body = call.engine, call.body

    def decode() -> Json:
        if not engine.info.offers_adapter(str(body.get("model"))):
            check_model(body.get("model"), call.served_name)
        try:
            return {"prompt": engine.detokenize(_TOKENS.validate_python(body.get("tokens")))}
        except ValidationError as error:
            raise field_error(error, "tokens") from None

    return await engine.run_in_thread(decode, call.size)
