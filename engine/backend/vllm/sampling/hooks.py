"""Calls a `BatchSampler` from either of vLLM's model runners.

A logits processor would not do: it runs after the penalties and log-probabilities, which must see a mix's blend, and
it can't give the sampled token to a second request. This can go once vLLM has hooks before and after its sampler.
"""

import sys
from typing import Any

import cloudpickle
from torch import Tensor
from vllm.v1.sample.ops import topk_topp_sampler

from .batch import BatchSampler, Layout
from .options import SamplerOptions, StepPlan
from .speculation import restore_v1_processors, verify_v2_by_sampling


def install(core: Any) -> None:
    """Workers on other nodes may have only vLLM, so they are sent this package's code."""
    package = sys.modules[str(__package__)]
    cloudpickle.register_pickle_by_value(package)
    try:
        core.collective_rpc(_install_in_worker)
    finally:
        cloudpickle.unregister_pickle_by_value(package)


def _install_in_worker(worker: Any) -> None:
    """Call once its KV cache is in place."""
    runner = worker.model_runner
    batch = BatchSampler(worker.model_config.get_vocab_size(), runner.device, topk_topp_sampler.apply_top_k_top_p)
    execute_model = runner.execute_model

    def execute_with_plan(scheduler_output: Any, *arguments: Any, **keywords: Any) -> Any:
        if runner.sampler is not None:  # In a pipeline, only the last stage samples.
            batch.begin(
                StepPlan.unpack(*getattr(scheduler_output, "spout_plan", ())), scheduler_output.finished_req_ids
            )
        return execute_model(scheduler_output, *arguments, **keywords)

    runner.execute_model = execute_with_plan
    (_hook_v2 if worker.use_v2_model_runner else _hook_v1)(runner, batch)


def _hook_v1(runner: Any, batch: BatchSampler) -> None:
    """With speculation, V1 passes the sampler one row for each request too, which is the row after its drafts."""
    sampler, inputs = runner.sampler, runner.input_batch
    sample, apply_processors, add_request = sampler.forward, sampler.apply_logits_processors, inputs.add_request

    def sample_with_options(logits: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not batch.samples and not batch.dropped:
            return sample(logits, *arguments, **keywords)
        layout = Layout(inputs.req_ids, runner.device)
        # A token that is thrown away must not use up a seed's random numbers.
        rows = inputs.generators.keys() & map(layout.index.get, batch.dropped)
        aside = {row: inputs.generators.pop(row) for row in rows}
        output = sample(batch.mix(logits, layout), *arguments, **keywords)
        inputs.generators.update(aside)
        batch.finish(output.sampled_token_ids, layout)
        return output

    def process(*arguments: Any) -> Tensor:
        logits = apply_processors(*arguments)
        return batch.process(logits, Layout(inputs.req_ids, runner.device)) if batch.samples else logits

    def add_with_written_tokens(state: Any) -> Any:
        """V1 takes a new request to have no output yet."""
        if not state.output_token_ids and (options := SamplerOptions.of(state.sampling_params)):
            state.output_token_ids.extend(options.written)
        return add_request(state)

    sampler.forward, sampler.apply_logits_processors = sample_with_options, process
    inputs.add_request = add_with_written_tokens
    if runner.speculative_config:
        restore_v1_processors(runner)


def _hook_v2(runner: Any, batch: BatchSampler) -> None:
    if runner.sampler is not None:
        runner.sampler.logits_processors.append(_V2Processor(runner, batch))
        runner.sampler = _V2Sampler(runner.sampler, batch)
    if runner.rejection_sampler is not None:
        runner.rejection_sampler = _V2Sampler(runner.rejection_sampler, batch)
        verify_v2_by_sampling()


class _V2Sampler:
    """Stands in for V2's sampler, or for the one that it uses with speculation."""

    def __init__(self, sampler: Any, batch: BatchSampler) -> None:
        self._sampler = sampler
        self._batch = batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __call__(self, logits: Tensor, inputs: Any, *arguments: Any) -> Any:
        if not self._batch.samples:
            return self._sampler(logits, inputs, *arguments)
        layout = _v2_layout(inputs.req_ids, logits, inputs.expanded_local_pos)
        output = self._sampler(self._batch.mix(logits, layout), inputs, *arguments)
        self._batch.finish(output.sampled_token_ids, layout)
        return output


class _V2Processor:
    """A logits processor, in V2's interface."""

    def __init__(self, runner: Any, batch: BatchSampler) -> None:
        self._request_ids = runner.req_states.index_to_req_id
        self._batch = batch

    def add_request(self, _slot: int, sampling_params: Any) -> bool:
        options = SamplerOptions.of(sampling_params)
        return bool(options and options.changes_logits)

    def apply_staged_writes(self) -> None:
        """`BatchSampler.begin` has made them."""

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        if not self._batch.samples:
            return logits
        request_ids = [self._request_ids[slot] for slot in context.idx_mapping_np.tolist()]
        return self._batch.process(logits, _v2_layout(request_ids, logits, context.expanded_local_pos))


def _v2_layout(request_ids: list[str], logits: Tensor, offsets: Tensor) -> Layout:
    return Layout(request_ids, logits.device, offsets if len(logits) > len(request_ids) else None)
