"""Every change that Spout makes to vLLM 0.32's client and core. Each says when it can go."""

import logging
import os
import queue
import signal
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from vllm.v1.engine.coordinator import DPCoordinatorProc
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.logprobs import LogprobsProcessor

from .lifetime import die_with_parent
from .logs import route_logs

PAIRED = "spout_paired"
_PARTNER_WAIT_SECONDS = 0.01
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_USERS_START_METHOD = os.environ.get(_START_METHOD)  # Read now, as configuring vLLM for a CPU overwrites it.

_run_core = EngineCoreProc.run_engine_core
_run_coordinator = DPCoordinatorProc.run_coordinator
_handle_request = EngineCoreProc._handle_client_request
_update_logprobs = LogprobsProcessor._update_sample_logprobs


def install(log_path: str | None) -> None:
    """Call once vLLM is configured, just before it starts its core process."""
    # A fork spares the core from importing vLLM again. vLLM itself turns to spawn where CUDA is already up.
    for_workers, os.environ[_START_METHOD] = os.environ.get(_START_METHOD, "fork"), _USERS_START_METHOD or "fork"
    EngineCoreProc.run_engine_core = partial(_core_main, os.getpid(), log_path, for_workers)
    DPCoordinatorProc.run_coordinator = partial(_coordinator_main, os.getpid(), log_path)
    LogprobsProcessor._update_sample_logprobs = _keep_rows_as_arrays


def _core_main(parent: int, log_path: str | None, for_workers: str, **arguments: Any) -> None:
    _adopt(parent, log_path)
    os.environ[_START_METHOD] = for_workers  # How the core starts its own workers is vLLM's business.
    EngineCoreProc._handle_client_request = _wait_for_partner
    _run_core(**arguments)


def _coordinator_main(parent: int, log_path: str | None, **arguments: Any) -> None:
    _adopt(parent, log_path)
    _run_coordinator(**arguments)


def _adopt(parent: int, log_path: str | None) -> None:
    """Set up one of vLLM's processes from inside. The wrappers above can go once vLLM has a hook there."""
    # Its own session keeps Ctrl-C and a group's SIGTERM from it: we decide when it ends.
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent(parent)

    output = os.open(log_path, os.O_WRONLY | os.O_APPEND) if log_path else 2
    os.dup2(output, 1)
    os.dup2(output, 2)
    # A fork inherits its parent's streams, and Cog's lead nowhere from here.
    stream = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    vars(sys).update(stdout=stream, stderr=stream)
    route_logs(logging.StreamHandler(stream))


def _wait_for_partner(core: Any, kind: Any, request: Any) -> None:
    """Put both halves of a mix in one step. It can go once vLLM can add several requests at once."""
    _handle_request(core, kind, request)
    params = getattr(request[0], "sampling_params", None) if isinstance(request, tuple) else None
    if params and params.extra_args and PAIRED in params.extra_args and core.input_queue.empty():
        with suppress(queue.Empty):
            _handle_request(core, *core.input_queue.get(timeout=_PARTNER_WAIT_SECONDS))


def _keep_rows_as_arrays(processor: Any, arrays: Any) -> None:
    """Beside a mix, every request with log-probabilities gets whole rows, which vLLM would copy, or even decode,
    item by item on the event loop. It can go once vLLM returns arrays, each as wide as was asked for.
    """
    tokens, logprobs, *rest = arrays
    if processor.num_logprobs == -1:
        processor.logprobs.token_ids, processor.logprobs.logprobs = tokens[0], logprobs[0]
    else:
        width = 1 + processor.num_logprobs  # The sampled token comes first.
        _update_logprobs(processor, (tokens[:, :width], logprobs[:, :width], *rest))
