"""Type aliases that every layer uses."""

from typing import Any

Json = dict[str, Any]
