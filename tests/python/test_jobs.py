import io
import runpy
from collections import defaultdict
from itertools import groupby

import pytest

from engine import JobQueue, Request
from tests.support.batches import records
from tests.support.models import CHAT, HEAL, MIX, ROOT, assert_greedy


def test_jobs_report_their_stages_and_fail_or_cancel_alone(engine):
    jobs = JobQueue(engine)
    plain, mixed, healed = (jobs.enqueue(Request(**fields)) for fields in (CHAT, MIX, HEAL))
    bad = jobs.enqueue("word " * 600, id="bad")
    stopped, never = (jobs.enqueue(Request("Count.", min_tokens=400)) for _ in range(2))
    never.cancel()
    events = defaultdict(list)
    for event in jobs:
        events[event.job].append(event)
        if event.job is stopped and event.stage == "streaming":
            stopped.cancel()
        if event.job is plain and event.stage == "done":
            late = jobs.enqueue(Request("Hi", max_tokens=1))

    def stages(job):
        return [stage for stage, _ in groupby(event.stage for event in events[job])]

    assert stages(plain) == stages(mixed) == stages(healed) == ["queued", "prefill", "streaming", "done"]
    assert stages(bad) == stages(never) == ["queued", "done"]
    assert all([event.stage for event in seen].count("done") == 1 for seen in events.values())
    assert_greedy(plain.text, CHAT)
    assert_greedy(mixed.text, CHAT)
    assert (bad.id, events[bad][-1].error.field) == ("bad", "prompt")
    assert events[stopped][-1].cancelled and events[never][-1].cancelled
    assert events[late][-1].summary.completion_tokens == 1


def test_leaving_the_loop_loses_no_event(engine):
    jobs = JobQueue(engine)
    job = jobs.enqueue(Request(**CHAT))
    while job.stage != "done":
        next(iter(jobs))
    assert_greedy(job.text, CHAT)


def test_more_jobs_than_slots(engine):
    jobs = JobQueue(engine)
    for _ in range(200):
        jobs.enqueue(Request("Hi", prompt_template="{prompt}", max_tokens=1))
    assert sorted(event.job.id for event in jobs if event.summary) == list(range(200))


def test_batch_keeps_order_and_goes_on_after_bad_lines(engine):
    lines = ['{"prompt": "A", "max_tokens": 6, "id": "x"}', "", "{oops", "[]", '{"prompt": "B"}', '{"top_p": 0}']
    found = list(records(engine, io.StringIO("\n".join(lines)), {"max_new_tokens": "2", "min_tokens": "2"}))
    assert [(record["line"], "error" in record) for record in found] == [(1, 0), (3, 1), (4, 1), (5, 0), (6, 1)]
    assert "one whole JSON object" in found[2]["error"]
    assert (found[0]["id"], found[3]["completion_tokens"]) == ("x", 2)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_examples(engine, example, capsys):
    runpy.run_path(str(example))["main"](engine)
    output = capsys.readouterr().out
    assert len(output.strip().splitlines()) >= 2
    assert example.stem != "jobs" or "Paris" in output
