"""Chooses what answers a command: a model in this process, or a running `spout serve`."""

from typing import TYPE_CHECKING, Any, TypeAlias

from ...core import Engine
from ...settings import Settings

if TYPE_CHECKING:
    from ..remote.engine import RemoteEngine

AnyEngine: TypeAlias = "Engine | RemoteEngine"


def open_engine(settings: Settings, **values: Any) -> AnyEngine:
    """Both kinds have `stream`, `settings` and `close`, and work in a `with`. `values` override the settings."""
    if not values.get("url", settings.url):
        return Engine(settings, **values)
    from ..remote.engine import RemoteEngine

    return RemoteEngine(settings, **values)
