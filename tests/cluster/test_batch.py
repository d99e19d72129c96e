"""Large batches, by the commands of docs/terminal.md and docs/python.md. `-k scripted` runs them without vLLM."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import cycle, islice

import pyarrow
import pytest
from pyarrow import parquet

from benchmarks.scripted import TEXT
from tests.support import models
from tests.support.cluster import KEY, ONE_CORE, SCRIPTED, nodes, ready_replicas, replica, router, with_ray
from tests.support.processes import SPOUT, environment, run, wait_for
from tests.support.recipes import recipe

pytestmark = [pytest.mark.cluster, pytest.mark.small_model]
SLOTS = 4
QUESTIONS = ["Name three colours.", "Tell me about the sea.", "How is bread made?"]
ON_SCRIPTED_TOKENS = """
from benchmarks.scripted import scripted_engine
from engine import Settings
"""


def expected_text(kind, prompt, tokens):
    if kind == "real":
        return models.decode(models.generate(models.prompt_ids({"prompt": prompt}), tokens))
    return models.decode(list(islice(cycle(models.smol_tokenizer().encode(TEXT)), tokens)))


def is_full(server):
    return server.http.get("/").json()["active_requests"] >= SLOTS


def journal_records(folder):
    path = folder / "results.jsonl.journal"
    entries = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
    return [entry["result"] for entry in entries if "result" in entry]


@pytest.mark.parametrize(
    ("kind", "loss"), [("scripted", "SIGKILL"), ("scripted", "SIGTERM"), ("scripted", "restart"), ("real", "SIGKILL")]
)
def test_a_batch_fills_both_replicas_and_survives_the_loss_of_one(tmp_path, kind, loss):
    variables, (words,) = recipe("terminal.md", "Batches over replicas")
    # On scripted tokens, a prompt is their rate.
    command, prompts = (SPOUT, QUESTIONS) if kind == "real" else (SCRIPTED, ["15", "20", "25"])
    # A batch that waits for a replica to start again needs more lines.
    count = 600 if loss == "restart" else 60
    lines = [{"prompt": prompts[n % 3], "max_tokens": 14 + n % 4, "temperature": 0, "id": n} for n in range(count)]
    (tmp_path / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    settings = {"command": command, "max_concurrency": SLOTS, "shutdown_grace": 0}
    with ExitStack() as stack:
        kept, lost = (stack.enter_context(replica(**settings)) for _ in range(2))
        front = stack.enter_context(router([kept, lost]))
        words = [front.url if word == "127.0.0.1:8000" else word for word in words[1:]]
        variables = environment() | variables | {"SPOUT_API_KEY": KEY}
        batch = stack.enter_context(subprocess.Popen([*SPOUT, *words], cwd=tmp_path, env=variables))
        stack.callback(batch.kill)
        wait_for(lambda: journal_records(tmp_path) and is_full(kept) and is_full(lost), 300, batch)
        if loss == "SIGTERM":
            lost.process.terminate()
        else:
            lost.close()
        wait_for(lambda: ready_replicas(front) == 1 and is_full(kept), 60, batch)
        if loss == "restart":
            back = stack.enter_context(replica(lost.http.base_url.port, **settings))
            wait_for(lambda: is_full(back), 60, batch)
        assert batch.wait(400) == 0
    records = list(map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines()))
    assert [(record["id"], record["text"]) for record in records] == [
        (line["id"], expected_text(kind, line["prompt"], line["max_tokens"])) for line in lines
    ]
    assert sorted(record["id"] for record in journal_records(tmp_path)) == list(range(count))


@pytest.mark.parametrize("kind", ["scripted", "real"])
def test_ray_data_answers_every_row_and_marks_the_bad_ones(tmp_path, kind):
    variables, ((*_, example, source, folder),) = recipe("python.md", "Ray Data")
    script = models.ROOT / example
    if kind == "scripted":
        text = script.read_text().replace("Engine()", "scripted_engine(Settings())")
        (script := tmp_path / "example.py").write_text(ON_SCRIPTED_TOKENS + text)
    # The first two are refused as requests are made, and the third by the engine.
    bad = {None: "is empty", "": "is empty", "a " * 1_100_000: "context"}
    prompts = [*QUESTIONS, *bad, *QUESTIONS]
    parquet.write_table(pyarrow.table({"id": range(len(prompts)), "prompt": prompts}), tmp_path / source)
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(dir="/tmp") as short, nodes() as (node, _):
        variables = environment() | variables | with_ray() | ONE_CORE | {"RAY_TMPDIR": short}
        run(*node, sys.executable, script, tmp_path / source, tmp_path / folder, env=variables, timeout=500)
    rows = sorted(parquet.read_table(tmp_path / folder).to_pylist(), key=lambda row: row["id"])
    assert [row["prompt"] for row in rows] == prompts
    for row in rows:
        if row["prompt"] in bad:
            assert bad[row["prompt"]] in row["error"] and not row["text"]
        else:
            assert (row["text"], row["error"]) == (expected_text(kind, row["prompt"], 12), "")
            assert row["finish_reason"] in ("stop", "length")
