"""vLLM's `AsyncLLM`, reduced to what decoding needs, under a watchdog."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError

from ..decoding.task import Task
from ..request import EngineError, Json, RequestError
from .lifetime import fatal_signal, kill_with_descendants
from .logs import EngineLog
from .quirks import PAIRED

_HEARTBEAT_SECONDS = 0.5


class Backend:
    """Made and used on the engine's loop. `on_failure` is called once, if vLLM dies or stalls."""

    def __init__(self, llm: Any, log: EngineLog, stall_timeout: float, on_failure: Callable[[str], None]) -> None:
        self.llm = llm
        self.context: int = llm.model_config.max_model_len
        self.processes: list[Any] = getattr(llm.engine_core.resources.engine_manager, "processes", [])
        self._vocabulary_size: int = llm.model_config.get_vocab_size()
        self._log = log
        self._ids = count()
        self._halted = ""
        self._watchdog = asyncio.create_task(self._watch(stall_timeout, on_failure))

    def check(self, task: Task) -> None:
        """Refuse what vLLM would. Judging a grammar takes a while, so this may run in any thread."""
        if self.llm.vllm_config.speculative_config and task.request.min_p:
            raise RequestError("min_p", "can't be combined with speculative decoding")
        if task.schema is not None:
            config = self.llm.vllm_config
            try:
                self._params(task).verify(
                    config.model_config, config.speculative_config, config.structured_outputs_config, self.llm.tokenizer
                )
            except Exception as error:  # Each grammar library raises its own types.
                raise RequestError(_constraint_field(task), f"is not supported: {str(error)[:300]}") from None

    async def tokens(self, task: Task) -> AsyncGenerator[list[int], None]:
        """Plain decoding: vLLM samples, and we get the ids that are new."""
        async with aclosing(self._generate(task.sequences[0], self._params(task))) as outputs:
            async for output in outputs:
                if output.finish_reason == "error" and task.schema is not None:
                    raise RequestError(_constraint_field(task), "has a schema that vLLM could not follow")
                if output.finish_reason in ("abort", "error"):
                    raise EngineError(f"vLLM ended the request with an {output.finish_reason}.")
                if output.token_ids:
                    yield output.token_ids

    async def rows(self, sequences: list[list[int]]) -> list[NDArray[np.float32]]:
        """The log-probability of every token, after each sequence."""
        last = len(sequences) - 1
        return await asyncio.gather(*(self._row(ids, index < last) for index, ids in enumerate(sequences)))

    async def describe(self) -> Json:
        """The model runner, kernels and limits that vLLM chose."""
        config = self.llm.vllm_config
        return dict(await self.llm.engine_core.call_utility_async("describe_worker")) | {
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "context": self.context,
            "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "graph_sizes": len(config.compilation_config.cudagraph_capture_sizes or ()),
        }

    async def cause_of_death(self) -> EngineError:
        """What to raise in place of vLLM's `EngineDeadError`, which gives no reason."""
        await asyncio.wait([self._watchdog])
        return EngineError(self._halted)

    @property
    def busy(self) -> bool:
        return bool(self.llm.output_processor.has_unfinished_requests())

    def halt(self, reason: str) -> None:
        """End vLLM's processes. They have nothing to save, and a stalled one would ignore a polite signal."""
        self._halted = reason
        self._log.silence()
        kill_with_descendants(self.processes)

    async def close(self) -> None:
        self._watchdog.cancel()
        for process in self.processes:
            process.join(5)
        self.llm.shutdown(timeout=0)
        await asyncio.sleep(0.01)  # Lets the tasks that vLLM cancelled end.
        # vLLM leaves its ZeroMQ threads and its processes' pipes to the garbage collector, and they are in cycles.
        for socket in list(self.llm.engine_core.ctx._sockets):
            socket.close(linger=0)
        self.llm.engine_core.resources.ctx.term()
        processes, self.processes = self.processes, []
        for process in processes:
            with suppress(ValueError):  # It has outlived SIGKILL, as a process that waits on a broken driver can.
                process.close()
        self._log.close()

    async def _row(self, ids: list[int], paired: bool) -> NDArray[np.float32]:
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            logprobs=-1,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args={PAIRED: True} if paired else None,
            skip_clone=True,
        )
        (output,) = [output async for output in self._generate(ids, params)]
        if not output.token_ids:
            raise EngineError(f"vLLM ended the request with an {output.finish_reason}.")
        row = np.full(self._vocabulary_size, -np.inf, dtype=np.float32)
        row[output.logprobs.token_ids] = output.logprobs.logprobs
        return row

    def _params(self, task: Task) -> SamplingParams:
        request = task.request
        return SamplingParams(
            max_tokens=task.max_tokens,
            min_tokens=task.min_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k if 0 < request.top_k < self._vocabulary_size else 0,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            seed=task.seed,
            stop_token_ids=sorted(task.end_tokens),
            structured_outputs=None if task.schema is None else StructuredOutputsParams(json=task.schema),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            skip_clone=True,
        )

    async def _generate(self, ids: list[int], params: SamplingParams) -> AsyncGenerator[Any, None]:
        try:
            async with aclosing(self.llm.generate(tokens_input(ids), params, f"spout-{next(self._ids)}")) as outputs:
                async for output in outputs:
                    yield output.outputs[0]
        except VLLMClientError as error:
            raise RequestError(getattr(error, "parameter", None) or "request", str(error)) from None
        except EngineDeadError:
            raise await self.cause_of_death() from None

    async def _watch(self, stall_timeout: float, on_failure: Callable[[str], None]) -> None:
        on_failure(await self._wait_for_trouble(stall_timeout))

    async def _wait_for_trouble(self, stall_timeout: float) -> str:
        # vLLM's `check_health` can replace this once it fails for a stalled core.
        # The core answers calls between its steps, so a full queue or a long, chunked prefill still answers.
        while not self.llm.errored:
            call = asyncio.ensure_future(self.llm.is_paused())
            call.add_done_callback(lambda done: done.cancelled() or done.exception())
            # Counting beats, not reading a clock, keeps a freeze of the whole worker from looking like a stall.
            beats = 0
            try:
                while not beats or not (call.done() or self.llm.errored):
                    if beats * _HEARTBEAT_SECONDS >= stall_timeout:
                        return f"The engine stalled: it made no progress for {stall_timeout:g} s."
                    await asyncio.sleep(_HEARTBEAT_SECONDS)
                    beats += 1
            finally:
                call.cancel()
        return f"The engine died: {fatal_signal(self.processes) or self._log.first_error() or 'its process exited.'}"


def _constraint_field(task: Task) -> str:
    return "response_format" if task.request.wants_json else "tools"
