"""Which model gave an answer. In a rolling update, the replicas at one URL can have different ones."""

import json
from collections.abc import Mapping

from ...request.errors import EngineError

_HEADER = "X-Spout-Identity"


def identity_header(identity: Mapping[str, str], adapter: str | None) -> dict[str, str]:
    """For the response of /generate/. It has only the adapter that answers, as a header's size is limited."""
    parts = {part: value for part, value in identity.items() if not part.startswith("adapter ")}
    if (own := f"adapter {adapter}") in identity:
        parts[own] = identity[own]
    return {_HEADER: json.dumps(parts)}


def read_identity(headers: Mapping[str, str]) -> dict[str, str]:
    """Empty if the server is of an earlier release."""
    return dict(json.loads(headers.get(_HEADER, "{}")))


def check_same_model(url: str, expected: Mapping[str, str], found: Mapping[str, str]) -> None:
    """As in a journal, only the parts that both sides have are compared."""
    if changed := [part for part in found if expected.get(part, found[part]) != found[part]]:
        new, old = (", ".join(f"{part} {side[part]}" for part in changed) for side in (found, expected))
        raise EngineError(
            f"A server at {url} has {new}, but this run began with {old}. "
            "If the replicas are being updated, finish or undo the update first."
        )
