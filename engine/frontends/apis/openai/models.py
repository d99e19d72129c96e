"""The list of models: the one that is served, and its adapters."""

import json
import time

from ....core import Engine
from ....request.types import Json
from ....settings import ANY_NAME
from ....weights.identity import digest
from ..calls import ApiCall, check_model

MODELS = "/v1/models"
_CREATED = int(time.time())
# A batch can go on after these defaults have changed. A digest of the salt would also help to guess it.
_NOT_IN_IDENTITY = ("cache_salt", "max_new_tokens", "max_thinking_tokens")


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
    others = {name: card | {"id": name, "root": name, "parent": base} for name in adapters}
    return {base: card | _for_batches(engine)} | others


def served_identity(engine: Engine) -> dict[str, str]:
    defaults = {name: value for name, value in engine.defaults.items() if name not in _NOT_IN_IDENTITY}
    return engine.info.identity | {"defaults": digest([json.dumps(defaults, sort_keys=True).encode()])}


def _for_batches(engine: Engine) -> Json:
    """With these, `spout run --batch --url` reads a line as this server would, and notices another model."""
    return {
        "identity": served_identity(engine),
        "lora_sources": engine.settings.lora_sources,
        "takes_any_name": engine.settings.served_name == ANY_NAME,
        "default_max_tokens": engine.defaults.get("max_new_tokens"),
    }
