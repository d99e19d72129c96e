"""Chooses what answers a command: a model in this process, or a running `spout serve`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from ...core import Engine, MakeEngine
from ...settings import Settings

if TYPE_CHECKING:
    from ..remote.engine import RemoteEngine

AnyEngine: TypeAlias = "Engine | RemoteEngine"
OpenEngine = Callable[..., AnyEngine]


def open_engine(settings: Settings, make_engine: MakeEngine = Engine, **values: Any) -> AnyEngine:
    """Both kinds have `stream`, `settings` and `close`, and work in a `with`. `values` override the settings."""
    if not values.get("url", settings.url):
        return make_engine(settings, **values)
    from ..remote.engine import RemoteEngine

    return RemoteEngine(settings, **values)
