"""`spout chat`: a conversation in the terminal."""

import io
import re
import sys
from collections.abc import Callable
from contextlib import suppress

from ...request.errors import RequestError, SpoutError
from ...request.fields import Request
from ...request.types import Json
from ...settings import Settings
from ..terminal.conversation import Conversation
from ..terminal.printer import ReplyPrinter, notify
from .connect import AnyEngine, OpenEngine

HELP = """\
/system TEXT  Set the system prompt. /system shows it, and /system "" removes it.
/retry        Ask the last turn again, in place of its answer.
/reset        Forget the conversation.
/save FILE    Write the conversation, for --messages @FILE. /save! FILE overwrites.
/help         Show this.
/exit         Leave, as Ctrl-D does.
Enter sends, and Alt-Enter starts a new line. Up and Ctrl-R find earlier turns. Ctrl-C stops an answer."""

# Any other line is for the model, as a turn may well begin with a path.
_COMMAND = re.compile(r"(/retry|/reset|/help|/exit)|(/system|/save!?)(?:\s+(.*))?", re.DOTALL)


def chat(open_engine: OpenEngine, settings: Settings, fields: Json, history_file: str | None) -> int:
    conversation = Conversation(fields, settings.defaults)
    if sys.stdin is None:
        raise RequestError("chat", "reads its turns from stdin, which is closed")
    typed = sys.stdin.isatty()
    read = _reader(history_file)
    with open_engine(settings) as engine:
        print("/help lists the commands. Ctrl-C stops an answer, and /exit or Ctrl-D leaves.", file=sys.stderr)
        if conversation.has_template:
            print("A prompt template has no place for earlier turns, so each line stands alone.", file=sys.stderr)
        while True:
            try:
                if request := _interpret(read(), conversation, typed):
                    conversation.answer(_show_answer(engine, request))
            except RequestError as error:
                notify(error)
            except SpoutError as error:
                if not (typed and settings.url):  # A server can come back, and the conversation is worth keeping.
                    raise
                notify(f"{error} /retry asks again.")
            except KeyboardInterrupt:
                print(file=sys.stderr)
            except EOFError:
                return 0


def _reader(history_file: str | None) -> Callable[[], str]:
    if sys.stdin.isatty():
        from ..terminal.editor import open_editor

        return open_editor(history_file, _is_one_line_command)
    if isinstance(sys.stdin, io.TextIOWrapper):  # Bytes that aren't UTF-8 then fail only their own turn.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return input


def _is_one_line_command(line: str) -> bool:
    """Of the commands, only a system prompt can have several lines."""
    command = _COMMAND.fullmatch(line.strip())
    return command is not None and command[2] != "/system"


def _interpret(line: str, conversation: Conversation, typed: bool) -> Request | None:
    """Carry out a command, or return the request that the line makes."""
    if not (command := _COMMAND.fullmatch(line.strip())):
        if typed and re.fullmatch(r"/[A-Za-z]+", line.strip()):
            raise RequestError(line.strip(), "is not a command. /help lists them")
        return conversation.ask(line) if line.strip() else None
    name, argument = command[1] or command[2], command[3]
    match name:
        case "/exit":
            raise EOFError
        case "/retry":
            return conversation.retry()
        case "/reset":
            conversation.reset()
        case "/help":
            print(HELP, file=sys.stderr)
        case "/system" if argument:
            conversation.set_system_prompt(_unquoted(argument))
        case "/system":
            notify(
                f"The system prompt is: {text}"
                if (text := conversation.system_prompt)
                else "This chat sets no system prompt."
            )
        case _ if argument:
            count = conversation.save(_unquoted(argument), overwrite=name == "/save!")
            notify(f"Saved {count} messages in {argument}.")
        case _:
            raise RequestError(name, f"needs a file's name, like {name} chat.json")
    return None


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(r""""[^"]*"|'[^']*'""", text) else text


def _show_answer(engine: AnyEngine, request: Request) -> str:
    """Print an answer until it ends or Ctrl-C stops it, and return as much as was shown."""
    shown, printer = [], ReplyPrinter()
    with suppress(KeyboardInterrupt), printer, engine.stream(request) as stream:
        for chunk in stream:
            shown.append(str(chunk))
            printer.show(chunk)
    print("\n", flush=True)
    return "".join(shown)
