"""A server's line of log for each request. It never holds a prompt, an answer or an error's message."""

import json
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from time import perf_counter
from urllib.parse import quote

from ..request.types import Json
from ..runtime.usage import Usage, usages

log = logging.getLogger("spout.requests")

_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class RequestLog:
    def __init__(self, style: str, route: str, id: object = None) -> None:
        """`style` is `SPOUT_LOG`. An `id` from a caller is kept if it is a plain word."""
        self.id = id if isinstance(id, str) and _PLAIN_ID.fullmatch(id) else f"req_{secrets.token_hex(12)}"
        self.route = route
        self._style = style
        self._arrived = perf_counter()
        self._usages: list[Usage] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Answers that are started in this block belong to the request."""
        token = usages.set(self._usages)
        try:
            yield
        finally:
            usages.reset(token)

    def write(self, status: int | str) -> None:
        if self._style == "off":
            return
        record = self._record(status)
        if self._style == "json":
            log.info("%s", json.dumps(record))
        else:
            time = record.pop("time")
            log.info("%s %s", time, " ".join(f"{name}={value}" for name, value in record.items() if value is not None))

    def _record(self, status: int | str) -> Json:
        """For several choices, the counts are sums and the queue and first-token times are the shortest."""
        answers, now = self._usages, perf_counter()
        tokens = sum(usage.completion_tokens for usage in answers)
        queued = min(((usage.started or usage.ended or now) - usage.arrived for usage in answers), default=None)
        first = min((usage.first_token - usage.arrived for usage in answers if usage.first_token), default=None)
        took = max((usage.ended or now) - usage.arrived for usage in answers) if tokens else None
        return {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "id": self.id,
            "route": quote(self.route[:200], safe="/{}:", errors="replace"),
            "status": status,
            "prompt_tokens": sum(usage.prompt_tokens for usage in answers),
            "completion_tokens": tokens,
            "queue_time": queued and round(queued, 3),
            "time_to_first_token": first and round(first, 3),
            "tokens_per_second": took and round(tokens / took, 1),
            "duration": round(now - self._arrived, 3),
            "finish_reason": ",".join(dict.fromkeys(usage.outcome or "cancelled" for usage in answers)) or None,
        }
