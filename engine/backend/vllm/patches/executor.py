"""Spout's part of the executor, through which vLLM's core reaches its workers."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
from vllm.v1.executor import Executor

from ..nodes import check_agreement, deployment_of, start_heartbeat
from ..phases import announce
from ..worker_info import describe_worker

# The front process passes these names to `collective_rpc`, and the executor answers them itself.
PROGRESS, DESCRIPTION = "spout_progress", "spout_description"


class SpoutExecutor(Executor):
    """Reports start-up phases and progress, and hooks the sampler. It can go once vLLM offers all three."""

    worker_hooks: Sequence[Callable[[Any], None]]
    scheduler_drafts: bool
    _computed_tokens = 0

    def determine_available_memory(self) -> Any:
        if (nodes := self.parallel_config.nnodes) > 1:
            check_agreement(call_in_workers(self, deployment_of), nodes)
        announce("compile")
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        announce("capture")
        times = super().compile_or_warm_up_model()
        for hook in self.worker_hooks:
            call_in_workers(self, hook)
        # Every worker must join the heartbeat, and this executor can't reach those of other data-parallel ranks.
        if self.parallel_config.nnodes > 1 and self.parallel_config.data_parallel_size == 1:
            call_in_workers(self, start_heartbeat)
        return times

    def execute_model(self, scheduler_output: Any, *arguments: Any, **keywords: Any) -> Any:
        self._computed_tokens += scheduler_output.total_num_scheduled_tokens
        return super().execute_model(scheduler_output, *arguments, **keywords)

    def take_draft_token_ids(self) -> Any:
        """The workers' empty drafts would replace the scheduler's."""
        return None if self.scheduler_drafts else super().take_draft_token_ids()

    def collective_rpc(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if method == PROGRESS:
            return [self._computed_tokens]
        if method == DESCRIPTION:
            return call_in_workers(self, describe_worker)
        return super().collective_rpc(method, *arguments, **keywords)


def call_in_workers(executor: Any, function: Callable[[Any], Any]) -> Any:
    """Workers on other nodes may not have Spout installed, so `function` is pickled by value."""
    package = sys.modules[str(__package__).rpartition(".")[0]]
    cloudpickle.register_pickle_by_value(package)
    try:
        return executor.collective_rpc(function)
    finally:
        cloudpickle.unregister_pickle_by_value(package)
