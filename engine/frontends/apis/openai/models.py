"""The list of models: the one that is served, and its adapters."""

import time

from ....core import Engine
from ....request.types import Json
from ..calls import ApiCall, check_model

MODELS = "/v1/models"
_CREATED = int(time.time())


async def list_models(call: ApiCall) -> Json:
    return {"object": "list", "data": list(_cards(call.engine).values())}


async def get_model(call: ApiCall) -> Json:
    cards, name = _cards(call.engine), call.path.removeprefix(f"{MODELS}/")
    if name in cards:
        return cards[name]
    check_model(name, call.served_name)
    base = call.engine.settings.public_name
    return cards[base] | {"id": name or base}


def _cards(engine: Engine) -> dict[str, Json]:
    base, info = engine.settings.public_name, engine.info
    card: Json = {"id": base, "object": "model", "created": _CREATED, "owned_by": "spout"}
    card |= {"root": info.name, "parent": None, "max_model_len": info.context, "permission": []}
    adapters = [name for name in info.adapters if name != info.default_adapter]
    return {base: card} | {name: card | {"id": name, "root": name, "parent": base} for name in adapters}
