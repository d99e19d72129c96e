"""Keeps Cog's server from fetching image URLs that the deployment doesn't allow."""

import inspect
from collections.abc import Callable
from typing import Any

from ...core import Engine


def guard_image_urls(predict: Callable[..., Any], engine: Engine) -> None:
    """Cog fetches a `Path` input from any host, which is how Replicate hands over an upload.

    Where the deployment lists its hosts, or the model takes no images, Cog is told that the input is text. The URLs
    then reach Spout, which applies its own rules. This can go once Cog can limit what it fetches.
    """
    annotations = inspect.unwrap(predict).__annotations__
    if "images" in annotations and (engine.settings.allowed_hosts or not engine.info.takes_images):
        annotations["images"] = list[str] | None
