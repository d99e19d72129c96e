"""Sends a request's tokens out of vLLM's core no more often than its reader takes them.

The front process's cost is per output, not per token, so merging outputs saves most of its work on a fast engine.
It can go once vLLM's `stream_interval` is a time, and is applied in the core.
"""

from dataclasses import dataclass, field
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

# The first outputs are never held, as they may decode to no text (a tag, a partial character) and delay the first.
_IMMEDIATE_OUTPUTS = 4


@dataclass(slots=True)
class _Outbox:
    client: int
    interval: float
    due: float = 0.0
    count: int = 0
    tokens: list[int] = field(default_factory=list)


class Delivery:
    def __init__(self) -> None:
        self._outboxes: dict[str, _Outbox] = {}
        self._ended: list[str] = []

    def open(self, request_id: str, client: int, interval: float) -> None:
        self._outboxes[request_id] = _Outbox(client, interval)

    def close(self, request_id: str) -> None:
        """Mark a request as finished. Its outbox stays until the next `hold`, which may carry its last output."""
        if request_id in self._outboxes:
            self._ended.append(request_id)

    def hold(self, results: dict[int, Any], now: float) -> dict[int, Any]:
        """Return a step's outputs by client, holding back tokens that aren't due and adding held ones that are."""
        if not self._outboxes:
            return results
        for result in results.values():
            result.outputs = [output for output in result.outputs if self._should_send(output, now)]
        while self._ended:
            self._outboxes.pop(self._ended.pop(), None)
        for request_id, outbox in self._outboxes.items():
            if outbox.tokens and now >= outbox.due:  # It had no output in this step, as after a preemption.
                late = EngineCoreOutput(request_id, outbox.tokens)
                results.setdefault(outbox.client, EngineCoreOutputs()).outputs.append(late)
                outbox.tokens, outbox.due = [], now + outbox.interval
        return {
            client: result
            for client, result in results.items()
            if result.outputs or result.scheduler_stats or result.finished_requests
        }

    def _should_send(self, output: Any, now: float) -> bool:
        if not (outbox := self._outboxes.get(output.request_id)):
            return True
        outbox.tokens += output.new_token_ids
        outbox.count += 1
        if now >= outbox.due:
            outbox.due = now + outbox.interval
        elif outbox.count > _IMMEDIATE_OUTPUTS and output.finish_reason is None and not output.events:
            return False
        output.new_token_ids, outbox.tokens = outbox.tokens, []
        return True
