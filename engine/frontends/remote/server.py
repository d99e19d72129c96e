"""HTTP with the server at a URL, and what to tell the user when it fails."""

import asyncio
import json
import os
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Any

import aiohttp

from ...request.errors import EngineError, SetupError
from ...settings import Settings
from .wire import base_url

CONNECT_SECONDS = 10
# uvicorn closes a connection that has been idle for 5 s, and would lose a request that was sent just then.
_KEEP_ALIVE_SECONDS = 2
# Spout's own JSON replies are short. Without a limit, a wrong URL that serves a large file would fill the memory.
_MAX_REPLY_BYTES = 2**20


class Unavailable(EngineError):
    """No replica took the request, or the one that had it was shut down. Another try may succeed."""


class Interrupted(Unavailable):
    """A replica failed while it had the request, so the request may be the cause."""


class Server:
    """A `spout serve`, or a router or proxy in front of several. Its coroutines all run on one loop."""

    def __init__(self, settings: Settings) -> None:
        self.url = base_url(settings.url or "")
        self._key = settings.api_key.get_secret_value().strip() if settings.api_key else ""
        if not self._key.isprintable():
            raise SetupError("SPOUT_API_KEY: has a line break or another character that a header can't hold")
        self._session: aiohttp.ClientSession

    async def open(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers={"User-Agent": "spout"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
        )

    async def close(self) -> None:
        if hasattr(self, "_session"):
            await self._session.close()

    async def get(self, path: str) -> tuple[aiohttp.ClientResponse, Any]:
        """The response, and its JSON or None."""
        with self.explaining_failures():
            async with (
                asyncio.timeout(CONNECT_SECONDS),
                self._session.get(self.url + path, allow_redirects=False) as response,
            ):
                return response, await read_json(response)

    def generate(self, body: bytes, silence: float | None) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """The request fails if no byte of its response comes for `silence` seconds."""
        return self._session.post(
            f"{self.url}/generate/",
            data=aiohttp.BytesPayload(body, content_type="application/json"),
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=silence),
        )

    async def health(self, seconds: float | None = None) -> int | None:
        """The status of /health, or None if there is no answer."""
        with suppress(aiohttp.ClientError, OSError):
            async with (
                asyncio.timeout(seconds or CONNECT_SECONDS),
                self._session.get(f"{self.url}/health", allow_redirects=False) as response,
            ):
                return response.status
        return None

    def refusal(self, response: aiohttp.ClientResponse) -> EngineError:
        """The error for a response that is neither what was asked for nor one of Spout's errors."""
        if response.status in (401, 403):
            if self._key:
                return EngineError(f"The server at {self.url} refused the key in SPOUT_API_KEY.")
            return EngineError(f"The server at {self.url} needs a key. Set SPOUT_API_KEY.")
        if 300 <= response.status < 400:  # Following it would send the prompt to a host that the user didn't name.
            place = response.headers.get("Location", "another address").partition("?")[0][:200]
            return EngineError(f"{self.url} redirects to {place}. If that is the server, give it as SPOUT_URL.")
        said = f"{response.status} {response.reason} to {response.method} {response.url.path}"
        if response.status in (408, 429) or response.status >= 500:
            return Unavailable(f"The server at {self.url}, or a proxy before it, answered {said}.")
        return EngineError(
            f"{self.url} is not the address of a `spout serve`: it answered {said}, but not as Spout does."
        )

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.SocketTimeoutError:
            raise Interrupted(f"A replica behind {self.url} has stopped answering.") from None
        except TimeoutError:
            raise Unavailable(
                f"{self.url} didn't answer within {CONNECT_SECONDS} s. Is the model still loading?"
            ) from None
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", error.certificate_error)
            raise EngineError(f"The certificate of {self.url} is not trusted: {cause}") from None
        except aiohttp.ClientSSLError:
            raise EngineError(f"TLS with {self.url} failed. `spout serve` itself takes http://.") from None
        except aiohttp.ClientConnectorError as error:
            # asyncio's message hides the cause, so it is looked up by errno. A DNS error has a negative errno.
            cause = os.strerror(code) if (code := error.errno or 0) > 0 else error.strerror or "no address answered"
            raise Unavailable(f"Can't reach {self.url}: {cause}. Start `spout serve`, or check SPOUT_URL.") from None
        except aiohttp.ClientResponseError:
            raise EngineError(f"{self.url} is not the address of a `spout serve`: its reply is not HTTP.") from None
        except (aiohttp.ClientError, OSError):
            raise Unavailable(f"The connection to {self.url} was cut before it answered.") from None


async def read_json(response: aiohttp.ClientResponse) -> Any:
    data = bytearray()
    while len(data) < _MAX_REPLY_BYTES and (part := await response.content.readany()):
        data += part
    with suppress(ValueError, RecursionError):
        return json.loads(data)
    return None
