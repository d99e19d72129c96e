"""Signed webhooks, to the hosts that the deployment lists and no others."""

import asyncio
import hmac
import json
import logging
import secrets
import time
from base64 import b64encode
from collections.abc import Collection, Sequence
from typing import NamedTuple

import aiohttp
from yarl import URL

from ....request.errors import RequestError
from ....request.hosts import REDIRECTS, is_allowed, parse_url
from ....request.limits import MAX_REDIRECTS
from .prediction import Prediction
from .submission import Envelope, Event

log = logging.getLogger("spout")

# Each webhook carries all the output so far, so `output` events come at most this often.
OUTPUT_SECONDS = 0.5
TIMEOUT_SECONDS = 10
# The pauses between the attempts at a `completed` event. A later event makes up for any other that is lost.
RETRY_SECONDS: Sequence[float] = (1, 4, 16)


class Target(NamedTuple):
    url: URL
    events: Collection[Event]


class _Undelivered(Exception):
    """Why, in words that follow "The webhook". They never hold the URL, which may be signed."""

    def __init__(self, reason: str, retryable: bool = False) -> None:
        super().__init__(reason)
        self.retryable = retryable


class Webhooks:
    def __init__(self, allowed_hosts: Sequence[str]) -> None:
        self._allowed_hosts = allowed_hosts
        self._key = secrets.token_bytes(24)
        self.secret = f"whsec_{b64encode(self._key).decode()}"

    def targets(self, envelope: Envelope) -> list[Target]:
        """Raises `RequestError` for a URL that may not be called."""
        wanted: dict[str, list[Event]] = {
            "webhook": envelope.webhook_events_filter or ["output", "completed"],
            "webhook_completed": ["completed"],
        }
        targets = []
        for name, events in wanted.items():
            if address := getattr(envelope, name):
                try:
                    targets.append(Target(self._checked(address, "is at"), events))
                except _Undelivered as error:
                    raise RequestError(name, str(error)) from None
        return targets

    async def follow(self, prediction: Prediction, target: Target, base: str) -> None:
        """Send a prediction's events one after another, so that they arrive in order."""
        sent = 0

        def has_more() -> bool:
            return len(prediction.output) > sent

        if "start" in target.events:
            await self._deliver(prediction, target.url, base)
        while "output" in target.events:
            await prediction.wait(until=has_more)
            if not has_more() or (prediction.done and "completed" in target.events):
                break
            sent = len(prediction.output)
            await self._deliver(prediction, target.url, base)
            await prediction.wait(OUTPUT_SECONDS)
        if "completed" in target.events:
            await prediction.wait()
            await self._deliver(prediction, target.url, base, RETRY_SECONDS)

    async def _deliver(self, prediction: Prediction, url: URL, base: str, pauses: Sequence[float] = ()) -> None:
        body = await asyncio.to_thread(json.dumps, prediction.to_json(base))
        id = f"msg_{secrets.token_hex(12)}"  # It stays the same, so that a receiver can tell a repeat.
        for pause in (*pauses, None):
            try:
                return await self._post(url, body.encode(), id)
            except _Undelivered as error:
                if pause is None or not error.retryable:
                    return _report(prediction, f"The webhook {error}.")
            await asyncio.sleep(pause)
        return None

    async def _post(self, url: URL, body: bytes, id: str) -> None:
        now = str(int(time.time()))
        signature = b64encode(hmac.digest(self._key, f"{id}.{now}.".encode() + body, "sha256")).decode()
        headers = {"Content-Type": "application/json", "User-Agent": "spout"}
        headers |= {"webhook-id": id, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), aiohttp.ClientSession(auto_decompress=False) as session:
                for _ in range(MAX_REDIRECTS + 1):
                    async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                        status, location = response.status, response.headers.get("Location")
                    if status < 300:
                        return
                    if status not in REDIRECTS or not location:
                        raise _Undelivered(f"was answered with {status}", retryable=status >= 400)
                    url = self._checked(location, "redirects to", url)
        except TimeoutError:
            raise _Undelivered(f"got no answer within {TIMEOUT_SECONDS} s", retryable=True) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _Undelivered(f"could not be sent ({type(error).__name__})", retryable=True) from None
        raise _Undelivered(f"redirects more than {MAX_REDIRECTS} times")

    def _checked(self, address: str, verb: str, previous: URL | None = None) -> URL:
        """The object that is checked is the one that is called, so two parsers can't disagree about its host."""
        try:
            url = previous.join(parse_url(address)) if previous else parse_url(address)
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError
            if is_allowed(url, self._allowed_hosts):
                return url
            place = ascii(url.host_port_subcomponent)[1:-1][:200]
        except ValueError:
            raise _Undelivered(f"{verb} an address that is not a valid http or https URL") from None
        raise _Undelivered(f"{verb} {place}, which SPOUT_ALLOWED_HOSTS doesn't list")


def _report(prediction: Prediction, problem: str) -> None:
    if problem not in prediction.logs:
        prediction.logs = f"{prediction.logs}{problem}\n"[-4096:]
        log.warning("Prediction %s: %s", prediction.id, problem)
