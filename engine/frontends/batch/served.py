"""What a batch knows of the model that answers it: its names, its adapters, its defaults and its identity."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from ...request.defaults import merge_fields
from ...settings import ANY_NAME, Settings


@dataclass(frozen=True)
class Served:
    name: str
    other_names: Collection[str | None] = ()
    """What else a line's `model` can be. With `ANY_NAME` among them, it can be anything."""
    adapters: Collection[str] = ()
    lora_sources: Collection[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """These come before the defaults of OpenAI's routes."""
    identity: dict[str, str] = field(default_factory=dict)

    def is_named(self, name: str) -> bool:
        return name == self.name or name in self.other_names

    def offers_adapter(self, name: str) -> bool:
        is_listed = "/" in name and any(fnmatchcase(name.lower(), pattern.lower()) for pattern in self.lora_sources)
        return not self.is_named(name) and (is_listed or name in self.adapters)


def from_settings(settings: Settings) -> Served:
    """As much as is known before the engine is open. Any name might be a server's."""
    if settings.url:
        return Served("", [ANY_NAME])
    names = [settings.model_name, settings.served_name]
    return Served(settings.public_name, names, settings.loras, settings.lora_sources)


def from_engine(engine: Any) -> Served:
    """`engine` is an `Engine`, or with a URL a `RemoteEngine`."""
    settings: Settings = engine.settings
    if not settings.url:
        return replace(from_settings(settings), defaults=engine.defaults, identity=engine.info.identity)
    base, *adapters = engine.list_models()
    any_name = base.get("takes_any_name") or settings.served_name == ANY_NAME
    return Served(
        base["id"],
        [engine.model_name, ANY_NAME if any_name else None],
        [adapter["id"] for adapter in adapters],
        base.get("lora_sources", ()),
        merge_fields(engine.v1_defaults, {"max_new_tokens": base.get("default_max_tokens")}),
        {"model": engine.model_name} | base.get("identity", {}),
    )


def concurrency(engine: Any) -> int:
    """How many requests keep the engine busy. Behind a router, it changes as replicas come and go."""
    return int(engine.concurrency if engine.settings.url else engine.settings.max_concurrency)
