"""The order in which a batch's lines start."""

import json
import os
import random
import signal
import threading
from collections import OrderedDict
from itertools import groupby
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import RequestError, Settings
from engine.frontends.batch import backlog
from engine.frontends.batch.lines import LineReader
from engine.frontends.batch.runner import StopSignals, answer_lines
from engine.frontends.data.rows import Row
from tests.support.processes import wait_for

from .test_batch import Shouter, jsonl, openai_line, piped, run, texts


@pytest.fixture
def engine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Shouter()


def document(number, length=2000):
    return f"Document {number}. ".ljust(length, "x")


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def hit_rate(prompts, room, block=64):
    """The share of blocks found in a prefix cache that has `room` characters, and evicts the least recently used."""
    cache, hits, blocks = OrderedDict(), 0, 0
    for prompt in prompts:
        prefixes = [hash(prompt[:end]) for end in range(block, len(prompt) + 1, block)]
        hits, blocks = hits + sum(prefix in cache for prefix in prefixes), blocks + len(prefixes)
        for prefix in reversed(prefixes):
            cache[prefix] = cache.pop(prefix, None)
        while len(cache) > room // block:
            cache.popitem(last=False)
    return hits / blocks


@pytest.mark.parametrize("output", ["out.jsonl", None])
def test_shuffled_questions_find_their_document_in_a_small_cache(engine, capsys, output):
    prompts = [f"{document(number)} Question {question}?" for number in range(50) for question in range(20)]
    random.Random(0).shuffle(prompts)
    assert run(jsonl(*prompts), output=output, make_engine=engine) == 0
    assert hit_rate(prompts, room=3 * 2000) < 0.1
    assert hit_rate(engine.prompts, room=3 * 2000) == 0.95  # Only each document's first question misses.
    assert (texts() if output else [record["text"] for record in printed(capsys)]) == list(map(str.upper, prompts))


@pytest.mark.parametrize(
    "sharing",
    [
        lambda n: {"prompt": "a", "system_prompt": document(n)},
        lambda n: {"prompt": document(n), "system_prompt": document("for all")},
        lambda n: {"prompt": "a", "prompt_template": document(n) + "{prompt}"},
        lambda n: {"prompt": "a", "images": [f"https://example.com/{n}.png"]},
        lambda n: {"prompt": "a", "tools": [{"function": {"name": "f", "description": document(n)}}]},
        lambda n: {"prompt": document(0), "lora": f"adapter{n}"},
        lambda n: {"prompt": document(0), "cache_salt": f"salt{n}"},
        lambda n: {"prompt_token_ids": [n] * 200},
        lambda n: {"messages": [{"role": "user", "content": document(n)}]},
    ],
)
def test_any_part_of_a_prompt_can_be_the_shared_one(engine, sharing):
    run(jsonl(*(sharing(seed % 2) | {"seed": seed} for seed in range(4))), make_engine=engine)
    assert [request.seed for request in engine.requests] == [0, 2, 1, 3]


def test_openais_lines_are_grouped_too(engine):
    bodies = ({"messages": [{"role": "user", "content": document(seed % 2)}], "seed": seed} for seed in range(4))
    run(jsonl(*map(openai_line, bodies)), make_engine=engine)
    assert [request.seed for request in engine.requests] == [0, 2, 1, 3]


def test_lines_that_share_only_what_all_do_keep_their_order(engine):
    prompts = ["b", document(9), "a", document(1), "b"]
    run(jsonl(*prompts), flags={"system_prompt": document(0)}, make_engine=engine)
    assert engine.prompts == prompts


@given(st.integers(0, 2**32), st.integers(1, 30), st.integers(1, 40_000), st.integers(1, 3), st.booleans())
def test_any_input_is_answered_once_and_within_the_window(seed, max_lines, max_bytes, slots, in_order):
    chance, engine = random.Random(seed), Shouter()(Settings(model="m", max_concurrency=slots))
    kinds = [chance.choice(["bad", "short", 0, 1, 2, 3]) for _ in range(chance.randrange(80))]
    reader, read, written = LineReader(engine.settings, {}), [], []
    window = min(max_lines, max_bytes // 1000 + 1 if {"bad", "short"}.isdisjoint(kinds) else max_lines)

    def lines():
        for number, kind in enumerate(kinds):
            while chance.random() < 0.05:
                yield None
            fields = {"bad": {}, "short": {"prompt": "a"}}.get(kind, {"prompt": document(kind, 500)})
            read.append(number)
            assert len(read) - len(written) <= 8 * slots + 3 * window
            yield reader.read(Row(number, json.dumps(fields | {"seed": number})))

    def before(request):
        assert max(read) - request.seed < 2 * window
        assert abs(request.seed - len(engine.requests) - kinds[: request.seed].count("bad")) < window
        # The newest line can be held, but never so many that the batch would wait for ever.
        while engine.held and (chance.random() < 0.5 or len(engine.held) >= slots):
            engine.finish(*engine.held.pop(chance.randrange(len(engine.held))))

    class Signals(StopSignals):
        def wait(self, get):
            if engine.held and chance.random() < 0.3:
                engine.finish(*engine.held.pop(chance.randrange(len(engine.held))))
            return get()

    engine.before, engine.hold = before, lambda _: chance.random() < 0.7
    with (
        patch.multiple(backlog, WINDOW_LINES=max_lines, WINDOW_BYTES=max_bytes),
        patch("engine.frontends.batch.runner._RESIZE_SECONDS", 0),
    ):
        for line in answer_lines(engine, "m", lines(), in_order, Signals()):
            written.append(line.row.line)
            assert line.record.get("seed") == (None if kinds[line.row.line] == "bad" else line.row.line)
    assert (written if in_order else sorted(written)) == list(range(len(kinds)))
    assert len(engine.requests) == len(kinds) - kinds.count("bad")


def test_large_lines_fill_the_window_sooner(engine, monkeypatch):
    monkeypatch.setattr(backlog, "WINDOW_BYTES", 79_000)  # Four lines, each held as a row and as a prompt.
    run(jsonl(*({"prompt": document(seed % 2, 10_000), "seed": seed} for seed in range(8))), make_engine=engine)
    assert [request.seed for request in engine.requests] == [0, 2, 1, 3, 4, 6, 5, 7]


def test_a_signal_shifts_no_record_of_lines_that_ran_out_of_order(engine, capsys):
    engine.before = lambda request: request.seed == 2 and signal.raise_signal(signal.SIGTERM)
    lines = jsonl(*({"prompt": document(seed % 2), "seed": seed} for seed in range(4)))
    assert run(lines, output=None, make_engine=engine) == 143
    assert [(record["line"], "error" in record) for record in printed(capsys)] == [(1, False), (2, True), (3, False)]


# Pipes.


@pytest.mark.timeout(30)
def test_a_writer_that_waits_for_each_record_gets_it(engine, monkeypatch):
    reading, writing = os.pipe()
    records = []
    monkeypatch.setattr("builtins.print", lambda text, **_: records.append(json.loads(text)))
    engine.hold = lambda _: True

    def write():
        with open(writing, "w", buffering=1) as pipe:
            for number in range(3):
                pipe.write(jsonl(document(number)))
                engine.finish(*wait_for(lambda: engine.held and engine.held.pop(), 10))
                wait_for(lambda count=number + 1: len(records) == count, 10)

    (writer := threading.Thread(target=write)).start()
    assert run(name=f"/dev/fd/{reading}", output=None, make_engine=engine) == 0
    writer.join()
    os.close(reading)
    assert [record["text"] for record in records] == [document(number).upper() for number in range(3)]


def test_a_quick_pipe_is_grouped(engine, monkeypatch):
    monkeypatch.setattr("engine.frontends.batch.pipe.PAUSE_SECONDS", 60)
    with piped(jsonl(*(document(number % 3, 500) for number in range(60)))) as name:
        assert run(name=name, output=None, make_engine=engine) == 0
    assert len(list(groupby(engine.prompts))) == 3


def test_a_pipe_that_breaks_off_loses_no_earlier_line(engine, capsys):
    with piped(json.dumps([{"prompt": document(0)}] * 2)[:-1]) as name, pytest.raises(RequestError, match="closed"):
        run(name=name, output=None, make_engine=engine)
    assert len(printed(capsys)) == 2


@pytest.mark.parametrize("count", [1, 500], ids=["silent", "ahead"])
def test_a_batch_that_stops_leaves_no_thread_on_its_pipe(engine, count):
    engine.before = lambda _: signal.raise_signal(signal.SIGTERM)
    with piped(jsonl("a") * count, keep_open=True) as name:
        assert run(name=name, output=None, make_engine=engine) == 143
        assert "spout-pipe" not in [thread.name for thread in threading.enumerate()]
