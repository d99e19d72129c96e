"""Batches as real processes: two over scripted tokens, and one on the model."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.models import CHAT, assert_greedy
from tests.support.processes import environment, spout, wait_for

SCRIPTED = [sys.executable, "-m", "benchmarks.scripted", "run"]
# To the scripted backend, a prompt is the rate in tokens a second.
ENDLESS, QUICK = {"prompt": "1", "max_tokens": 4000}, {"prompt": "0", "max_tokens": 4}


def write(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def parse(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


@contextmanager
def started(*arguments):
    command = [*SCRIPTED, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_sigkill_then_sigterm_then_the_same_output(tmp_path):
    source, output, journal = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "out.jsonl.journal"
    arguments = ("--batch", source, "--output", output)

    def stored():
        return [entry["result"] for entry in parse(journal.read_text()) if "result" in entry]

    write(source, ENDLESS, *[QUICK] * 20)
    with started(*arguments) as process:
        wait_for(lambda: journal.exists() and len(stored()) == 20, 120, process)
        second = spout("run", *arguments)
        assert second.returncode == 2 and "another batch is writing" in second.stderr
    write(source, ENDLESS, *[QUICK] * 30)
    with started(*arguments) as process:
        wait_for(lambda: len(stored()) == 30, 120, process)
        process.terminate()
        assert process.wait(30) == 143 and "30 of 31 answers" in process.stderr.read()
    before = sorted(stored(), key=lambda record: record["line"])
    assert not output.exists()
    write(source, *[QUICK] * 31)
    with started(*arguments) as process:
        assert process.wait(120) == 0 and "31/31" in process.stderr.read()
    first, *rest = parse(output.read_text())
    assert first["line"] == 1 and rest == before and len(stored()) == 31


@pytest.mark.slow
def test_sigterm_prints_the_answers_behind_a_long_line():
    with started("--batch", "-", "--max-concurrency", "3") as process:
        # These fill the window. The quick ones finish during the two seconds that the first takes.
        lines = [QUICK | {"prompt": "2", "max_tokens": 5}, ENDLESS, *[QUICK] * 22]
        process.stdin.write("".join(json.dumps(line) + "\n" for line in lines))
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["line"] == 1
        process.send_signal(signal.SIGTERM)
        long, *rest = parse(process.stdout.read())
        assert process.wait(30) == 143
    assert "stopped before" in long["error"] and [record["completion_tokens"] for record in rest] == [4] * 22


@pytest.mark.slow
@pytest.mark.small_model
def test_on_the_model(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"messages": [{"role": "user", "content": CHAT["prompt"]}], "max_tokens": CHAT["max_new_tokens"]}
    write(source, CHAT | {"label": "x"}, {"custom_id": "c", "url": "/v1/chat/completions", "body": body})
    arguments = ("run", "--batch", source, "--output", output, "--temperature", "0")
    done = spout(*arguments)
    assert done.returncode == 0 and not done.stdout, done.stderr
    ours, theirs = results = parse(output.read_text())
    assert_greedy(ours["text"], CHAT)
    assert_greedy(theirs["response"]["body"]["choices"][0]["message"]["content"], CHAT)
    assert (ours["label"], theirs["custom_id"]) == ("x", "c")
    assert "2 of 2 lines already" in spout(*arguments).stderr and parse(output.read_text()) == results
