"""vLLM's metrics about requests, counted for callers' answers.

One answer can be several requests to vLLM, and one that ends on a stop string is an abort to it. So Spout shows series
of its own in place of these, with the same names and buckets. Those about the engine's own work are left to vLLM.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric

from ...request.errors import SetupError
from ...runtime.usage import Usage

_REASONS = {"length": "length", "cancelled": "abort", "error": "error"}


def _observations(usage: Usage) -> dict[str, float | None]:
    """By the name of vLLM's histogram. An answer that ended early has None for what it didn't reach."""
    began, first, later_tokens = usage.started, usage.first_token, usage.completion_tokens - 1
    return {
        "e2e_request_latency_seconds": usage.ended - usage.arrived,
        "request_queue_time_seconds": (began or usage.ended) - usage.arrived,
        "time_to_first_token_seconds": first - usage.arrived if first else None,
        "request_prefill_time_seconds": first - began if first else None,
        "request_decode_time_seconds": usage.ended - first if first else None,
        "request_inference_time_seconds": usage.ended - began if began else None,
        "request_time_per_output_token_seconds": (usage.ended - first) / later_tokens if later_tokens > 0 else None,
        "request_prompt_tokens": usage.prompt_tokens,
        "request_generation_tokens": usage.completion_tokens,
        "request_max_num_generation_tokens": usage.completion_tokens,
        "request_params_max_tokens": usage.max_tokens or None,
        "request_params_n": 1,
    }


class AnswerMetrics:
    """A Prometheus collector of all the process's series. Make it once vLLM is up. Use it on the engine's loop."""

    def __init__(self) -> None:
        self._vllm_metrics = {family.name: family for family in REGISTRY.collect()}
        self._own = CollectorRegistry()
        self._histograms = {name: self._replace(name)[0] for name in _observations(Usage())}
        self._prompt_tokens = self._replace("prompt_tokens")[0]
        self._completion_tokens = self._replace("generation_tokens")[0]
        reasons = [labels["finished_reason"] for labels in self._label_sets("request_success")]
        self._finished = dict(zip(reasons, self._replace("request_success"), strict=True))
        self._counted: dict[Usage, tuple[int, int]] = {}

    def start(self, usage: Usage) -> None:
        self._counted[usage] = 0, 0

    def finish(self, usage: Usage) -> None:
        self._count_tokens(usage)
        del self._counted[usage]
        self._finished[_REASONS.get(usage.outcome, "stop")].inc()
        for name, value in _observations(usage).items():
            if value is not None:
                self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        for usage in self._counted:  # Running answers are counted at scrape time, to keep that work out of each step.
            self._count_tokens(usage)
        own = {family.name: family for family in self._own.collect()}
        return (own.get(family.name, family) for family in REGISTRY.collect())

    def _count_tokens(self, usage: Usage) -> None:
        prompt, completion = self._counted[usage]
        self._prompt_tokens.inc(usage.prompt_tokens - prompt)
        self._completion_tokens.inc(usage.completion_tokens - completion)
        self._counted[usage] = usage.prompt_tokens, usage.completion_tokens

    def _label_sets(self, name: str) -> list[dict[str, str]]:
        """The label sets of this vLLM metric, for the first data-parallel rank only."""
        if not (family := self._vllm_metrics.get(f"vllm:{name}")):
            raise SetupError(f"Spout doesn't fit this vLLM, which has no metric vllm:{name}.")
        series = [sample.labels for sample in family.samples if sample.name[len(family.name) :] in ("_total", "_count")]
        return [labels for labels in series if labels["engine"] == series[0]["engine"]]

    def _replace(self, name: str) -> list[Any]:
        """New series like vLLM's, one for each set of labels."""
        label_sets, family = self._label_sets(name), self._vllm_metrics[f"vllm:{name}"]
        buckets = sorted({float(sample.labels["le"]) for sample in family.samples if "le" in sample.labels})
        make: Any = partial(Histogram, buckets=buckets) if buckets else Counter
        metric = make(family.name, family.documentation, list(label_sets[0]), registry=None)
        self._own.register(metric)
        return [metric.labels(**labels) for labels in label_sets]
