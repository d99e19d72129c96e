import json
import subprocess
import sys

import pytest

from benchmarks import report
from tests.support.models import SMALL
from tests.support.processes import environment

ONE = "tokens/s, 1 streams"


def test_ratios_are_taken_within_a_round():
    """The medians are equal, though one peer is ahead in two rounds of three."""
    runs = {"cog": [{ONE: rate} for rate in (20, 30, 10)], "vllm-same": [{ONE: rate} for rate in (10, 20, 40)]}
    assert report.table(report.ratios(runs)).splitlines()[-1] == "| tokens/s, 1 stream | 1.5 (0.25–2) |"


def bench(*options):
    command = [sys.executable, "-m", "benchmarks", "--rounds", "1", *options]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.small_model
@pytest.mark.parametrize("mode", [[], ["--paired"]])
def test_the_benchmark_runs_real_servers(mode, tmp_path):
    bench("--model", SMALL, "--peers", "cog", "vllm-same", "--tokens", "3", "--out", tmp_path, *mode)
    results = json.loads((tmp_path / "results.json").read_text())
    (ours,), (theirs,) = results["runs"].values()
    assert results["ratios"]["cog ÷ vllm-same"][0][ONE] == ours[ONE] / theirs[ONE]
    assert ("launch to first token s" in ours) != bool(mode)
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_scripted_source_fits_both_front_ends(tmp_path):
    bench("--ceiling", "--out", tmp_path)
    runs = json.loads((tmp_path / "ceiling.json").read_text())
    assert [name for name, (figures,) in runs.items() if figures["tokens/s, 64 streams"]] == ["cog", "http"]


@pytest.mark.slow
def test_the_samplers_run_on_the_fast_engine():
    assert "| 16 mixes ÷ 32 plain streams | 0." in bench("--fast", "--samplers", "--tokens", "16")
