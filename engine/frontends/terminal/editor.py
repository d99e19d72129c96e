"""The line editor of `spout chat`, on prompt_toolkit."""

import os
import select
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from ...request.errors import RequestError

# Keys that follow Enter within this time were pasted, as nobody types so fast.
_PASTE_SECONDS = 0.02
_TEXT_KEYS = (Keys.Enter, Keys.ControlJ, Keys.Tab)


def open_editor(history_file: str | None, stands_alone: Callable[[str], bool]) -> Callable[[], str]:
    """A function that reads one turn. A line for which `stands_alone` holds is never joined to its neighbours."""
    keys = KeyBindings()

    @keys.add("enter", eager=True)
    @keys.add("c-j", eager=True)
    def enter(event: KeyPressEvent) -> None:
        """Keep a paste as one turn, even where the terminal lacks bracketed paste or the editor wasn't open yet."""
        buffer, waiting = event.current_buffer, event.key_processor.input_queue
        following = _following_text(event)
        if event.data == "\r" and following.startswith("\n"):
            waiting.popleft()
        if following.strip() and not stands_alone(buffer.text) and not stands_alone(following.strip().splitlines()[0]):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        history=_history(history_file),
        key_bindings=ConditionalKeyBindings(keys, ~is_searching),
        enable_suspend=True,
        output=None if sys.stdout.isatty() else create_output(sys.stderr),
    )
    return session.prompt


def _following_text(event: KeyPressEvent) -> str:
    """The text that has arrived after this key. It stays in the queue."""
    waiting = event.key_processor.input_queue
    while True:
        text = "".join(press.data for press in waiting if press.key in _TEXT_KEYS or not isinstance(press.key, Keys))
        if text.strip() or not select.select([event.app.input], [], [], _PASTE_SECONDS)[0]:
            return text
        if not (presses := event.app.input.read_keys()):
            return text
        waiting.extend(presses)


def _history(name: str | None) -> History:
    if not name:
        return InMemoryHistory()
    try:
        os.close(os.open(path := os.path.expanduser(name), os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        raise RequestError("history", f"can't write to {name}: {error.strerror}") from None
    return FileHistory(path)
