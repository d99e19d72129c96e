"""A turn's content, which is a string or a list of parts: `{"type": "text", "text": ...}` and `{"type": "image"}`."""

from collections.abc import Callable, Sequence

from ..request.types import Json

Content = str | list[Json]
IMAGE: Json = {"type": "image"}


def as_parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_text(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def has_image(content: Content) -> bool:
    return not isinstance(content, str) and any(part["type"] == "image" for part in content)


def map_text(change: Callable[[str], str], content: Content) -> Content:
    if isinstance(content, str):
        return change(content)
    return [part | {"text": change(part["text"])} if "text" in part else part for part in content]


def join(contents: Sequence[Content], separator: str) -> Content:
    """The result is a string, or a list of parts if there are images."""
    if not any(map(has_image, contents)):
        return separator.join(map(as_text, contents))
    joined: list[Json] = []
    for content in contents:
        for part in as_parts(separator if joined else []) + as_parts(content):
            # Merge adjacent text parts. Some templates trim each part, which would remove the separator.
            if "text" in part and joined and "text" in joined[-1]:
                joined[-1] = joined[-1] | {"text": joined[-1]["text"] + part["text"]}
            else:
                joined.append(part)
    return joined
