"""Downloading an image, from the hosts that the deployment lists and no others."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..request.hosts import REDIRECTS, is_allowed, parse_url
from ..request.limits import MAX_IMAGE_SECONDS, MAX_REDIRECTS, check_image_bytes

if TYPE_CHECKING:
    from aiohttp import ClientResponse

# A compressed reply could grow without bound, and some hosts refuse a client that doesn't name itself.
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "spout"}


class ImageError(Exception):
    """What is wrong with one image. The message continues a sentence that begins "image 1"."""


async def download(address: str, allowed_hosts: Sequence[str], used: int, deadline: float) -> bytes:
    """`used` is the bytes of the request's earlier images, and `deadline` is on the event loop's clock.

    No message repeats the URL, which may be signed.
    """
    import aiohttp

    try:
        # The object that is checked is the one that is fetched, so two parsers can't disagree about its host.
        url = parse_url(address)
        async with (
            asyncio.timeout_at(deadline),
            aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session,
        ):
            for redirects in range(MAX_REDIRECTS + 1):
                if not is_allowed(url, allowed_hosts):
                    place = (url.host_port_subcomponent or url.scheme)[:200]
                    where = f"redirects to {place}" if redirects else f"is at {place}"
                    raise ImageError(f"{where}, which SPOUT_ALLOWED_HOSTS doesn't list. Send a data URL instead")
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in REDIRECTS or "Location" not in response.headers:
                        return await _read(response, used)
                    url = url.join(parse_url(response.headers["Location"]))
        raise ImageError(f"redirects more than {MAX_REDIRECTS} times")
    except TimeoutError:
        raise ImageError(f"didn't arrive within the limit of {MAX_IMAGE_SECONDS} s for a request's images") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ImageError(f"could not be fetched ({type(error).__name__})") from None
    except ValueError:
        raise ImageError("has a URL that is not valid") from None


async def _read(response: "ClientResponse", used: int) -> bytes:
    if response.status != 200:
        raise ImageError(f"could not be fetched: its host answered {response.status}")
    check_image_bytes(used + (response.content_length or 0))
    data = bytearray()
    async for part in response.content.iter_any():
        data += part
        check_image_bytes(used + len(data))
    return bytes(data)
