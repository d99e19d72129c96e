"""A `spout` command on a real pseudo-terminal, and the real HTTP app for it to talk to."""

import os
import pty
import re
import select
import subprocess
import termios
from contextlib import contextmanager

import uvicorn

from engine.frontends.http.app import create_app
from engine.frontends.listening import bind, url_of

from .processes import SPOUT, environment, wait_for

_WHERE_IS_THE_CURSOR = b"\x1b[6n"


class Terminal:
    def __init__(self, *arguments, term="xterm", stdout=None, patience=30, **settings):
        self._screen, self._device = pty.openpty()
        termios.tcsetwinsize(self._device, (24, 200))
        self._shown, self._patience = b"", patience
        # Where it can, the editor redraws its prompt, but it asks only once for pastes to be marked.
        self._prompt = "> " if term == "dumb" else "\x1b[?2004h"
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *SPOUT, *map(str, arguments)],
            stdin=self._device,
            stdout=stdout or self._device,
            stderr=self._device,
            env=environment(**settings) | {"TERM": term},
        )

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, text):
        """Wait for the text, and return what came before it."""
        wait_for(lambda: text.encode() in self._read(), self._patience, self.process)
        before, _, self._shown = self._shown.partition(text.encode())
        return before.decode()

    def prompt(self):
        """Wait until the editor is open, and return what came before it."""
        shown = self.expect(self._prompt)
        wait_for(lambda: not termios.tcgetattr(self._device)[3] & termios.ICANON, 30, self.process)
        return shown

    def enter(self, keys):
        """Send a turn, and return all that was shown until the next prompt."""
        self.type(keys)
        return self.prompt()

    def wait(self):
        return self.process.wait(30)

    def _read(self):
        while select.select([self._screen], [], [], 0)[0]:
            self._shown = re.sub(rb"\r+\n", b"\n", self._shown + os.read(self._screen, 65536))
        if _WHERE_IS_THE_CURSOR in self._shown:
            self.type("\x1b[1;1R" * self._shown.count(_WHERE_IS_THE_CURSOR))
            self._shown = self._shown.replace(_WHERE_IS_THE_CURSOR, b"")
        return self._shown

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self._read()[-2000:])
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
        os.close(self._device)


@contextmanager
def serving(engine):
    """The address of the HTTP app over this engine."""
    with bind("127.0.0.1", 0, None) as listener:
        config = uvicorn.Config(create_app(engine), log_config=None, lifespan="off", ws="none")
        server = uvicorn.Server(config)
        url, running = url_of(listener), engine.submit(server.serve([listener]))
        try:
            yield url
        finally:
            server.should_exit = server.force_exit = True
            running.result(10)
