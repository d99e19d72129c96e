"""`spout check` passes on an engine that works, and names the part that doesn't."""

from dataclasses import replace

import pytest

from engine import Stream
from engine.backend.vllm.client import VllmBackend
from engine.decoding.text import Detokenizer
from engine.frontends.cli.check import run_check
from engine.frontends.cli.probes import PROBES
from engine.runtime.scheduling import FairQueue

params, write = VllmBackend._params, Stream.write
EXTRA_ARGS = "engine.backend.vllm.client.extra_args"


def without_stops(pieces, _, **options):
    return Detokenizer(pieces, [], **options)


def with_alpha(alpha):
    return lambda decode_params, _: {"spout": {"second_prompt": decode_params.sequences[1], "alpha": alpha}}


@pytest.mark.parametrize("name", PROBES)
def test_a_working_engine_passes(engine, name):
    assert run_check(lambda: PROBES[name](engine)).get("error") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "broken", "complaint"),
    [
        ("streaming", "engine.Stream.write", lambda stream, text, _: write(stream, text * 2), "should come"),
        ("streaming", "engine.Stream._announce", lambda stream: None, "one chunk"),
        ("stop_strings", "engine.model.Detokenizer", without_stops, "not ' Monday, Tue'"),
        ("healing", "engine.model.remove_last_token", lambda decode_params, *_: (decode_params, None), "after 'http:'"),
        ("mixing", EXTRA_ARGS, with_alpha(0), "where ' red"),
        ("mixing", EXTRA_ARGS, with_alpha(1), "where ' Monday"),
        ("samplers", EXTRA_ARGS, lambda *_: None, "in spite of"),
        (
            "schema",
            "engine.backend.vllm.client.VllmBackend._params",
            lambda backend, decode_params: params(backend, replace(decode_params, grammar=None)),
            "doesn't fit the schema",
        ),
        ("cancelling", "engine.Stream.bind", lambda stream, abort: None, "still running"),
    ],
)
def test_a_broken_part_fails(engine, monkeypatch, name, target, broken, complaint):
    monkeypatch.setattr(target, broken)
    assert complaint in run_check(lambda: PROBES[name](engine))["error"]


@pytest.mark.slow
def test_requests_that_take_turns_fail_the_batching_check(engine, monkeypatch):
    monkeypatch.setattr(engine, "_slots", FairQueue(1))
    assert "didn't share a batch" in run_check(lambda: PROBES["batching"](engine))["error"]
