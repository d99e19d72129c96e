"""The figures of all rounds, as tables, JSON and a plot."""

import json
import os
import platform
from pathlib import Path
from statistics import median

from engine.info import describe_hardware
from engine.request.types import Json

from .compare import STREAMS, Runs

_COMPARED = (
    *("tokens/s, 1 streams", "tokens/s, 32 streams", "first token median ms, 32 streams"),
    *("cold launch to first token s", "launch to first token s", "peak memory GB"),
)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(_number, values))
    return f"{_number(median(values))} ({_number(min(values))}–{_number(max(values))})"


def table(runs: Runs) -> str:
    """A row for each measure and a column for each name: the median, then the range."""
    measures = dict.fromkeys(measure for rounds in runs.values() for figures in rounds for measure in figures)
    rows = [["", *runs], ["---"] * (len(runs) + 1)]
    rows += [
        [measure.replace(" 1 streams", " 1 stream")]
        + [spread([figures[measure] for figures in rounds if measure in figures]) for rounds in runs.values()]
        for measure in measures
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def ratios(runs: Runs) -> Runs:
    """Ratios between peers within each round, so that a drift between rounds cancels out."""
    pairs = [("cog", other) for other in runs if other != "cog-awq"]
    pairs += [("v1", other) for other in runs if other.startswith("vllm")]
    pairs += [("cog-awq", other) for other in runs if not other.startswith(("vllm", "http", "v1"))]
    return {
        f"{ours} ÷ {other}": [
            {measure: mine[measure] / theirs[measure] for measure in _COMPARED if measure in theirs}
            for mine, theirs in zip(runs[ours], runs[other], strict=False)
        ]
        for ours, other in pairs
        if ours != other and ours in runs
    }


def write(runs: Runs, model: str, folder: Path) -> str:
    for figures in runs.get("cog", []):
        figures["32 streams ÷ 1"] = figures["tokens/s, 32 streams"] / figures["tokens/s, 1 streams"]
    about: Json = {"model": model, "machine": platform.machine(), "cores": len(os.sched_getaffinity(0))}
    about["hardware"] = describe_hardware()
    (folder / "results.json").write_text(json.dumps(about | {"runs": runs, "ratios": ratios(runs)}, indent=1))
    text = "\n".join(f"{table(figures)}\n" for figures in (runs, ratios(runs)) if figures)
    (folder / "results.md").write_text(text)
    _plot(runs, model, folder / "throughput.png")
    return text


def _plot(runs: Runs, model: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.3 + 0.35 * len(runs)), layout="constrained")
    figure.suptitle(f"{model}: output tokens/s (median and range)")
    panels = figure.subplots(1, len(STREAMS), sharey=True)
    colours = ["tab:blue" if name.startswith(("cog", "http", "v1")) else "silver" for name in runs]
    for panel, streams in zip(panels, STREAMS, strict=True):
        rates = [[figures[f"tokens/s, {streams} streams"] for figures in rounds] for rounds in runs.values()]
        whiskers = [[median(r) - min(r) for r in rates], [max(r) - median(r) for r in rates]]
        panel.barh(list(runs), list(map(median, rates)), xerr=whiskers, color=colours)
        panel.set_title(f"{streams} at once")
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=90)
