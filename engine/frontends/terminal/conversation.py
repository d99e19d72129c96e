"""The turns of a chat, and the requests that they make."""

import json
import os
from contextlib import suppress

from ...request.defaults import build_request
from ...request.errors import RequestError
from ...request.fields import Request
from ...request.types import Json
from ..remote.wire import image_urls


class Conversation:
    """`fields` are the command's flags, and `defaults` those of the settings. Both are checked here."""

    def __init__(self, fields: Json, defaults: Json) -> None:
        self._defaults = defaults
        self._fields = {name: value for name, value in fields.items() if name not in ("messages", "images")}
        request = build_request(fields | {"prompt": "-"}, defaults)
        if request.wants_token_details:
            raise RequestError("chat", "shows only text. For token ids and log-probabilities, use `spout run`")
        self.has_template = bool(request.prompt_template)
        self._images = image_urls(request)
        self._opening = [message.model_dump(exclude_none=True) for message in request.messages or ()]
        self.messages: list[Json] = list(self._opening)
        self._unanswered: list[Json] | None = None

    def reset(self) -> None:
        self.messages, self._unanswered = list(self._opening), None

    def ask(self, text: str) -> Request:
        """The turn joins the conversation only once it has an answer, so one that is refused does no harm."""
        content: str | list[Json] = text
        if self._images and self.messages == self._opening and not self.has_template:
            images = [{"type": "image_url", "image_url": {"url": url}} for url in self._images]
            content = [*images, {"type": "text", "text": text}]
        return self._request([*self.messages, {"role": "user", "content": content}])

    def retry(self) -> Request:
        """The last turn again, whether it was answered or failed."""
        messages = self._unanswered or self.messages
        if not (turns := [index for index, message in enumerate(messages) if message["role"] == "user"]):
            raise RequestError("/retry", "nothing has been asked yet")
        return self._request(messages[: turns[-1] + 1])

    def answer(self, text: str) -> None:
        self.messages = [*(self._unanswered or ()), {"role": "assistant", "content": text}]
        self._unanswered = None

    @property
    def system_prompt(self) -> str | None:
        """None leaves it to the server or the chat template."""
        texts = [message["content"] for message in self._with_system_prompt() if _is_system(message)]
        return "\n\n".join(map(str, texts)) if texts else None

    def set_system_prompt(self, text: str) -> None:
        """It replaces any that came with the opening messages."""
        fields = self._fields | {"system_prompt": text}
        build_request(fields | {"prompt": "-"}, self._defaults)  # A prompt template may have no place for it.
        self._fields = fields
        for messages in (self._opening, self.messages, self._unanswered or []):
            messages[:] = [message for message in messages if not _is_system(message)]

    def save(self, name: str, overwrite: bool) -> int:
        """Write the messages in the form that `--messages` takes, and return their number."""
        if not (messages := self._with_system_prompt()):
            raise RequestError("/save", "the conversation is empty")
        data = (json.dumps(messages, ensure_ascii=False, indent=2) + "\n").encode()
        if os.path.isdir(path := os.path.expanduser(name)):
            raise RequestError("/save", f"{name} is a folder; give a file's name")
        try:
            _write(path, data, overwrite)
        except FileExistsError:
            raise RequestError("/save", f"{name} is already there. `/save! {name}` overwrites it") from None
        except (OSError, ValueError) as error:
            raise RequestError("/save", f"can't write {name}: {getattr(error, 'strerror', error)}") from None
        return len(messages)

    def _with_system_prompt(self) -> list[Json]:
        default = None if any(map(_is_system, self.messages)) else self._defaults.get("system_prompt")
        text = self._fields.get("system_prompt", default)
        return [*([{"role": "system", "content": text}] if text else ()), *self.messages]

    def _request(self, messages: list[Json]) -> Request:
        self._unanswered = messages
        if self.has_template:
            asked = {"prompt": messages[-1]["content"], "images": self._images or None}
            return build_request(self._fields | asked, self._defaults)
        return build_request(self._fields | {"messages": messages}, self._defaults, {"truncate_history": True})


def _is_system(message: Json) -> bool:
    return message["role"] in ("system", "developer")


def _write(path: str, data: bytes, overwrite: bool) -> None:
    """A write that fails leaves no half of a file, and doesn't harm the one that it was to replace."""
    if overwrite := overwrite and os.path.isfile(path):
        path = os.path.realpath(path)
    new = f"{path}.{os.getpid()}.tmp" if overwrite else path
    descriptor = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(new, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(new)
        raise
