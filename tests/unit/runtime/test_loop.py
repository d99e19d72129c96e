"""The engine's event loop."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]])
def test_a_process_with_closed_standard_streams_ends_cleanly(closed):
    program = (
        f"import os; from engine.runtime.loop import LoopThread; [*map(os.close, {closed})]; LoopThread('x').close()"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_stdin_stays_open_after_it_is_read():
    program = "import os; from engine.frontends.terminal.reading import read_stdin; print(read_stdin()); os.fstat(0)"
    assert subprocess.check_output([sys.executable, "-c", program], input="Hi", text=True) == "Hi\n"
