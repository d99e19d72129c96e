"""Runs the model's own image processor, which vLLM holds."""

import asyncio
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from vllm.exceptions import VLLMClientError

from ...request.errors import RequestError
from ..protocol import PlacedImages, PromptImage


def takes_images(renderer: Any) -> bool:
    return bool(renderer.mm_processor and renderer.mm_processor.info.allowed_mm_limits.get("image"))


def place_images(
    renderer: Any, ids: list[int], images: Sequence[PromptImage], cache_salt: str | None
) -> tuple[list[int], PlacedImages]:
    # vLLM's processor and encoder caches ignore `cache_salt`, so the salt is hashed into each image's UUID.
    names = [sha256(f"{one.digest}{cache_salt or ''}".encode()).hexdigest() for one in images]
    prompt = {
        "prompt_token_ids": ids,
        "multi_modal_data": {"image": [one.image for one in images]},
        "multi_modal_uuids": {"image": names},
    }
    try:
        # vLLM's processor cache expects each prompt to reach the core once and in order. Spout may drop or resend one.
        # The async call uses vLLM's single processor thread, as some image processors are not thread-safe.
        features = asyncio.run(renderer.process_for_engine_async(prompt, time.time(), skip_mm_cache=True))
    except (VLLMClientError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise RequestError("images", f"were refused by the model's image processor: {cause[:300]}") from None
    del features["arrival_time"]
    spans = [range(place.offset, place.offset + place.length) for place in features["mm_placeholders"]["image"]]
    return features.pop("prompt_token_ids"), PlacedImages(spans, features)
