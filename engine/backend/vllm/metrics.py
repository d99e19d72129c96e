"""vLLM's metrics about requests, counted for callers' answers.

One answer can be several requests to vLLM, and one that ends on a stop string is an abort to it. So Spout feeds these
series itself, under vLLM's names. Those about the engine's own work, such as the KV cache, are left to vLLM.
"""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any

from vllm.v1.engine import FinishReason
from vllm.v1.metrics.loggers import PrometheusStatLogger

from ...usage import Usage

_REASONS = {"length": FinishReason.LENGTH, "cancelled": FinishReason.ABORT, "error": FinishReason.ERROR}
_MUTED: Any = defaultdict(lambda: SimpleNamespace(inc=lambda *_: None, observe=lambda _: None))


def _observations(usage: Usage) -> dict[str, float | None]:
    """By the name of vLLM's histogram. An answer that ended early has None for what it didn't reach."""
    began, first, later_tokens = usage.started, usage.first_token, usage.completion_tokens - 1
    return {
        "e2e_time_request": usage.ended - usage.arrived,
        "queue_time_request": (began or usage.ended) - usage.arrived,
        "time_to_first_token": first - usage.arrived if first else None,
        "prefill_time_request": first - began if first else None,
        "decode_time_request": usage.ended - first if first else None,
        "inference_time_request": usage.ended - began if began else None,
        "request_time_per_output_token": (usage.ended - first) / later_tokens if later_tokens > 0 else None,
        "num_prompt_tokens_request": usage.prompt_tokens,
        "num_generation_tokens_request": usage.completion_tokens,
        "max_num_generation_tokens_request": usage.completion_tokens,
        "max_tokens_request": usage.max_tokens or None,
        "n_request": 1,
    }


class AnswerMetrics:
    """Use it on the engine's loop."""

    def __init__(self, llm: Any) -> None:
        (logger,) = [one for one in llm.logger_manager.stat_loggers if isinstance(one, PrometheusStatLogger)]
        engine = logger.engine_indexes[0]

        def take(name: str) -> Any:
            series = getattr(logger, name)[engine]
            setattr(logger, name, _MUTED)
            return series

        self._histograms = {name: take(f"histogram_{name}") for name in _observations(Usage())}
        self._prompt_tokens, self._completion_tokens = take("counter_prompt_tokens"), take("counter_generation_tokens")
        self._finished = {reason: series[engine] for reason, series in logger.counter_request_success.items()}
        logger.counter_request_success = defaultdict(lambda: _MUTED)
        self._counted: dict[Usage, tuple[int, int]] = {}

    def start(self, usage: Usage) -> None:
        self._counted[usage] = 0, 0

    def catch_up(self) -> None:
        """Count the tokens of the answers under way. Doing it only when asked keeps it out of each step."""
        for usage in self._counted:
            self._count_tokens(usage)

    def finish(self, usage: Usage) -> None:
        self._count_tokens(usage)
        del self._counted[usage]
        self._finished[_REASONS.get(usage.outcome, FinishReason.STOP)].inc()
        for name, value in _observations(usage).items():
            if value is not None:
                self._histograms[name].observe(value)

    def _count_tokens(self, usage: Usage) -> None:
        prompt, completion = self._counted[usage]
        self._prompt_tokens.inc(usage.prompt_tokens - prompt)
        self._completion_tokens.inc(usage.completion_tokens - completion)
        self._counted[usage] = usage.prompt_tokens, usage.completion_tokens
