"""`spout chat`: a conversation in the terminal."""

import sys
from base64 import b64encode
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ...core import Engine
from ...errors import RequestError
from ...limits import Json
from ...request import Request
from ...settings import Settings
from .printer import ReplyPrinter


def chat(settings: Settings, fields: Json) -> int:
    fields = {"truncate_history": not fields.get("prompt_template")} | fields
    if Request("-", **fields).wants_token_details:  # This also checks the flags before the wait for the engine.
        raise RequestError("chat", "shows only text. For token ids and log-probabilities, use `spout run`")
    opening: list[Json] = fields.pop("messages", None) or []
    images = [_image_part(image) for image in fields.pop("images", ())]
    history = list(opening)
    with suppress(ImportError):
        import_module("readline")  # Gives `input` line editing and history.
    with Engine(settings) as engine:
        print("Ctrl-C stops an answer, /reset forgets the conversation, /exit or Ctrl-D leaves.", file=sys.stderr)
        if fields.get("prompt_template"):
            print("A prompt template has no place for earlier turns, so each line stands alone.", file=sys.stderr)
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
                if line.strip() == "/exit":
                    return 0
                if line.strip() == "/reset":
                    history = list(opening)
                elif line.strip():
                    turn = {"role": "user", "content": [*(images if history == opening else ()), line]}
                    asked = {"prompt": line} if fields.get("prompt_template") else {"messages": [*history, turn]}
                    answer = _show_answer(engine, Request(**asked, **fields))
                    history += [turn, {"role": "assistant", "content": answer}]
            except RequestError as error:
                print(f"spout: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print()
            except EOFError:
                return 0


def _image_part(image: str | Path) -> Json:
    if isinstance(image, Path):
        image = f"data:;base64,{b64encode(image.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": image}}


def _show_answer(engine: Engine, request: Request) -> str:
    """Print an answer until it ends or Ctrl-C stops it, and return as much as was shown."""
    shown, printer = [], ReplyPrinter()
    with suppress(KeyboardInterrupt), engine.stream(request) as stream:
        for chunk in stream:
            shown.append(str(chunk))
            printer.show(chunk)
    print("\n", flush=True)
    return "".join(shown)
