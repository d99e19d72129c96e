"""`--url` with a router: how many lines run at once, and what becomes of those whose replica is lost."""

import asyncio
import resource
from pathlib import Path

import pytest

from engine import EngineError, Settings
from engine.frontends.batch.run import run_batch
from engine.frontends.cli.connect import open_engine
from engine.frontends.remote.identity import identity_header, read_identity
from engine.frontends.remote.retries import MAX_INTERRUPTIONS, MAX_TRIES
from engine.frontends.remote.slots import Slots
from engine.runtime.stream import join
from tests.unit.frontends.batch.test_batch import jsonl, read, texts

from .fleet import running_fleet

REFUSALS = [500, 502, 503, 504, "halted", "shut down"]
INTERRUPTIONS = ["cut", "cut early", "dead"]


@pytest.fixture
def fleet(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("engine.POLL", "engine.RETRY", "retries.FIRST_PAUSE", "replicas.FRESH"):
        monkeypatch.setattr(f"engine.frontends.remote.{name}_SECONDS", 0.003)
    with running_fleet() as fleet:
        yield fleet


def batch(fleet, prompts, **settings):
    Path("in.jsonl").write_text(jsonl(*prompts))
    return run_batch(open_engine, Settings(url=fleet.url, **settings), {}, "in.jsonl", "out.jsonl")


def words(count):
    return [f"word {number}" for number in range(count)]


def shouted(prompts):
    return [prompt.upper() for prompt in prompts]


def ask(fleet, **settings):
    with open_engine(Settings(url=fleet.url, **settings)) as engine:
        return join(list(engine.stream("word"))).text


# How many run at once. No answer finishes until enough do, so too few would end in the test's timeout.


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("is_router", "settings", "wanted"),
    [(True, {}, 8 * 80), (True, {"max_concurrency": 64}, 64), (False, {}, 80), (False, {"max_concurrency": 99}, 99)],
)
def test_every_slot_is_filled_unless_a_limit_is_given(fleet, is_router, settings, wanted):
    fleet.is_router, fleet.ready, fleet.slots = is_router, 8, 64
    fleet.may_finish = lambda _: fleet.peak >= wanted
    assert batch(fleet, prompts := words(wanted + 50), **settings) == 0
    assert fleet.peak == wanted and texts() == shouted(prompts)


@pytest.mark.timeout(30)
def test_replicas_that_are_added_are_filled_although_no_line_finishes(fleet):
    def may_finish(_):
        if fleet.peak == 5:
            fleet.ready = 4
        return fleet.peak >= 20

    fleet.ready, fleet.may_finish = 1, may_finish
    assert batch(fleet, words(50)) == 0 and fleet.peak == 20


def test_slots_are_given_in_order_and_a_cancelled_wait_takes_none():
    async def check():
        slots, order, leave = Slots(1), [], asyncio.Event()

        async def use(number):
            async with slots:
                order.append(number)
                await leave.wait()

        tasks = [asyncio.create_task(use(number)) for number in range(6)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        slots.resize(2)
        tasks[2].cancel()  # It has been given the new slot, but has not run yet.
        for _ in range(3):
            await asyncio.sleep(0)
        assert order == [0, 3]
        leave.set()
        await asyncio.wait(tasks)
        assert order == [0, 3, 4, 5]

    asyncio.run(check())


def test_the_limit_on_open_files_is_raised_as_far_as_it_can_be(monkeypatch):
    limits = [(1024, 4096)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    assert Slots(640).limit == 640 and len(limits) == 1
    assert Slots(2000).limit == 2000 and 2000 < limits[-1][0] < 4096
    assert 3000 < Slots(9000).limit < limits[-1][0] == 4096


# Losses.


@pytest.mark.parametrize("fate", [*REFUSALS, *INTERRUPTIONS, 429])
def test_a_lost_line_runs_again_from_its_start(fleet, fate):
    fleet.fate = lambda prompt, number: fate if number < 3 and prompt.endswith("1") else None
    assert batch(fleet, prompts := words(15)) == 0 and texts() == shouted(prompts)
    assert fleet.tries == {prompt: 3 if prompt.endswith("1") else 1 for prompt in prompts}
    assert sorted(entry["line"] for entry in read("out.jsonl.journal") if "line" in entry) == list(range(1, 16))


def test_a_replica_that_goes_silent_loses_its_lines(fleet, monkeypatch):
    monkeypatch.setattr("engine.frontends.remote.generation.MIN_SILENCE_SECONDS", 0)
    fleet.fate = lambda prompt, number: "frozen" if (prompt, number) == ("ab", 1) else None
    assert batch(fleet, ["ab", "cd"], stall_timeout=0.5) == 0 and texts() == ["AB", "CD"]


@pytest.mark.parametrize(
    ("fate", "tries", "cause"),
    [
        ("cut", MAX_INTERRUPTIONS, "was cut"),
        ("dead", MAX_INTERRUPTIONS, "The core died."),
        (502, MAX_TRIES, "answered 502"),
        ("shut down", MAX_TRIES, "shutting down"),
        ("own error", 1, "It went wrong."),
        (413, 1, "was refused with 413"),
    ],
)
def test_a_line_that_always_fails_does_so_alone(fleet, fate, tries, cause):
    fleet.fate = lambda prompt, _: fate if prompt == "poison" else None
    assert batch(fleet, ["ab", "poison", "cd"]) == 1 and texts() == ["AB", None, "CD"]
    assert fleet.tries["poison"] == tries and cause in read()[1]["error"]


def test_last_tries_run_one_at_a_time(fleet):
    together = []

    def fate(prompt, number):
        if number == MAX_INTERRUPTIONS:
            together.append(sum(fleet.tries[other] == number for other in fleet.running))
        return "cut"

    fleet.fate = fate
    assert batch(fleet, words(6)) == 1 and together == [1] * 6


def test_a_batch_waits_for_replicas_to_come_back(fleet):
    def fate(prompt, number):
        if (prompt, number) == ("word 9", 1):
            fleet.ready = 0
            asyncio.get_running_loop().call_later(0.5, setattr, fleet, "ready", 1)  # Longer than all the pauses.
            return "cut"
        return None

    fleet.fate = fate
    assert batch(fleet, prompts := words(40)) == 0 and texts() == shouted(prompts)


@pytest.mark.parametrize(
    ("how", "cause"),
    [("no replica", "has no healthy replica"), ("no router", "Connection refused"), ("only 502", "answered 502")],
)
def test_a_service_that_stays_away_ends_the_batch_and_fails_no_line(fleet, capsys, how, cause):
    def fate(prompt, _):
        if prompt == "ab":
            return None
        if how == "no replica":
            fleet.ready = 0
        elif how == "no router":
            fleet.closing = asyncio.create_task(fleet.runner.cleanup())
        fleet.root_failures = 10**6
        return 502

    fleet.fate = fate
    with pytest.raises(EngineError, match=cause):
        batch(fleet, ["ab", "cd", "ef"], stall_timeout=0.3, max_concurrency=1)
    assert "1 of 3 answers are in out.jsonl.journal" in capsys.readouterr().err
    assert [entry["line"] for entry in read("out.jsonl.journal") if "line" in entry] == [1]
    if how != "no router":
        fleet.__init__()
        assert batch(fleet, ["ab", "cd", "ef"]) == 0 and set(fleet.tries) == {"cd", "ef"}


def test_a_lone_server_that_has_failed_is_not_waited_for(fleet):
    fleet.is_router = False
    fleet.fate = lambda *_: setattr(fleet, "ready", 0) or "dead"
    with pytest.raises(EngineError, match="^The core died.$"):
        batch(fleet, ["ab"], stall_timeout=3600)
    assert fleet.tries == {"ab": 1}


def test_a_line_runs_again_behind_any_proxy_that_stays_healthy(fleet):
    fleet.is_router, fleet.fate = False, lambda _, number: {1: 502, 2: "cut"}.get(number)
    assert batch(fleet, ["ab"]) == 0 and texts() == ["AB"]


@pytest.mark.parametrize("fate", [502, "halted", "cut early"])
def test_one_answer_is_asked_for_again_before_any_text(fleet, fate):
    fleet.root_failures, fleet.fate = 2, lambda _, number: fate if number == 1 else None
    assert ask(fleet) == "WORD"


@pytest.mark.parametrize(("fate", "cause"), [("cut", "was cut"), ("dead", "core died"), ("shut down", "shutting down")])
def test_one_answer_is_not_asked_for_again_after_text(fleet, fate, cause):
    fleet.fate = lambda *_: fate
    with pytest.raises(EngineError, match=cause):
        ask(fleet)
    assert fleet.tries == {"word": 1}


def test_a_router_without_replicas_is_named_as_such(fleet):
    fleet.ready = 0
    with pytest.raises(EngineError, match=f"The router at {fleet.url} has no healthy replica"):
        ask(fleet, stall_timeout=0.05)


# Rolling updates.


def test_no_answer_of_another_model_enters_a_batch(fleet):
    def fate(prompt, _):
        fleet.identity = {"model": "m", "weights": "new" if prompt == "cd" else "old"}

    fleet.fate = fate
    with pytest.raises(EngineError, match="has weights new, but this run began with weights old"):
        batch(fleet, ["ab", "cd"], max_concurrency=1)
    assert [entry["line"] for entry in read("out.jsonl.journal") if "line" in entry] == [1]


@pytest.mark.timeout(30)
def test_replicas_that_do_not_name_their_model_are_checked_when_they_change(fleet):
    def fate(*_):
        fleet.ready, fleet.identity = 3, {"model": "m", "weights": "new"}
        return "frozen"

    fleet.names_its_model, fleet.fate = False, fate
    with pytest.raises(EngineError, match="has weights new"):
        batch(fleet, ["ab"])


def test_one_answer_must_come_from_the_model_only_if_that_was_named(fleet):
    fleet.identity = {"model": "other"}
    assert ask(fleet) == "WORD"
    with pytest.raises(EngineError, match="has model other, but this run began with model m"):
        ask(fleet, model="m")


def test_the_header_names_only_the_adapter_that_answers():
    identity = {"model": "módel", "adapter a": "1", "adapter b": "2"}
    assert read_identity(identity_header(identity, "b")) == {"model": "módel", "adapter b": "2"}
    assert read_identity(identity_header(identity, None)) == {"model": "módel"}
