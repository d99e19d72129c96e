"""Pictures, the vision model, and transformers as the reference for it."""

import base64
import io
from functools import cache

from PIL import Image, ImageDraw

from .models import fetch

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile for each picture. By default there are 17, which takes a CPU many seconds.
ONE_TILE = {"do_image_splitting": False}


def disc(colour, kind="PNG", **options):
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((70, 30, 250, 210), colour)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data), "detail": "auto"}}


@cache
def _reference():
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(fetch(VISION), dtype=torch.float32)
    return AutoProcessor.from_pretrained(fetch(VISION)), model


@cache
def reference_answer(*parts, count=8, tiled=False):
    """The prompt's ids, and the greedy answer's ids and text, for a user's turn of texts and image files."""
    processor, model = _reference()
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    inputs = processor(text=text, images=[images], return_tensors="pt", **{} if tiled else ONE_TILE)
    prompt = inputs["input_ids"][0].tolist()
    answer = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()
    return prompt, answer, processor.decode(answer, skip_special_tokens=True)
