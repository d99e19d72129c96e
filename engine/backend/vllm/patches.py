"""The changes that Spout makes to vLLM 0.32's client and core. Those for its samplers are in `sampling/`.

Each says why it is needed and when it can go, and has a test in tests/unit/test_patches.py that fails then.
"""

import ctypes
import logging
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import SchedulerConfig
from vllm.v1.engine.coordinator import DPCoordinatorProc
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor import multiproc_executor, uniproc_executor
from vllm.v1.structured_output import StructuredOutputManager, backend_guidance

from ...processes import die_with_parent
from . import act_order  # noqa: F401 (It has to be registered before vLLM is configured.)
from .hardware import cuda_is_started
from .logs import route_logs
from .phases import announce
from .sampling import hooks
from .sampling.scheduler import with_spout_scheduling
from .worker_info import describe_worker

_OMP_PAUSE_HARD = 2
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_USERS_START_METHOD = os.environ.get(_START_METHOD)  # Read now, as configuring vLLM for a CPU overwrites it.

_run_core = EngineCoreProc.run_engine_core
_run_coordinator = DPCoordinatorProc.run_coordinator
_initialize_kv_caches = EngineCoreProc._initialize_kv_caches
_init_grammar_manager = StructuredOutputManager.__init__
_accept_tokens = backend_guidance.GuidanceGrammar.accept_tokens
_get_scheduler_class = SchedulerConfig.get_scheduler_cls


def install(log_path: str) -> None:
    """Call once vLLM is configured, just before it starts its core process."""
    # A fork spares the core from importing vLLM again.
    method = _USERS_START_METHOD or ("spawn" if cuda_is_started() else "fork")
    for_workers, os.environ[_START_METHOD] = os.environ.get(_START_METHOD, "fork"), method
    EngineCoreProc.run_engine_core = partial(_core_main, os.getpid(), log_path, for_workers)
    DPCoordinatorProc.run_coordinator = partial(_coordinator_main, os.getpid(), log_path)
    backend_guidance.validate_guidance_grammar = _skip_validation
    SamplingParams._validate_spec_decode = _allow_beside_speculation


def _core_main(parent: int, log_path: str, for_workers: str, **arguments: Any) -> None:
    _adopt(parent, log_path)
    os.environ[_START_METHOD] = for_workers  # How the core starts its own workers is vLLM's business.
    SchedulerConfig.get_scheduler_cls = lambda config: with_spout_scheduling(_get_scheduler_class(config))
    backend_guidance.GuidanceGrammar.accept_tokens = _accept_unless_failed
    EngineCoreProc._initialize_kv_caches = _initialize_in_phases
    StructuredOutputManager.__init__ = _init_with_more_threads
    # The client can call any method of the core by name.
    EngineCoreProc.describe_worker = lambda core: core.collective_rpc(describe_worker)[0]
    EngineCoreProc.computed_tokens = _computed_tokens
    # The workers meet through a file that vLLM leaves in TMPDIR. This one has no name. It can go once vLLM cleans up.
    with tempfile.TemporaryFile() as store:
        for executor in (multiproc_executor, uniproc_executor):
            executor.get_file_store_init_method = lambda: f"file:///proc/{os.getpid()}/fd/{store.fileno()}"
        _run_core(**arguments)


def _coordinator_main(parent: int, log_path: str, **arguments: Any) -> None:
    _adopt(parent, log_path)
    _run_coordinator(**arguments)


def _adopt(parent: int, log_path: str) -> None:
    """Set up one of vLLM's processes from inside. The wrappers above can go once vLLM has a hook there."""
    # Its own session keeps Ctrl-C and a group's SIGTERM from it: we decide when it ends.
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent(parent)

    output = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    # A fork inherits its parent's streams, and Cog's lead nowhere from here.
    stream = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    vars(sys).update(stdout=stream, stderr=stream)
    route_logs(logging.StreamHandler(stream))


def _initialize_in_phases(core: Any, *arguments: Any) -> Any:
    """Tell the parent how far the start has come. It can go once vLLM reports that itself."""
    capture = core.model_executor.compile_or_warm_up_model

    def announce_and_capture() -> Any:
        announce("capture")
        return capture()

    core.model_executor.compile_or_warm_up_model = announce_and_capture
    announce("compile")
    config = _initialize_kv_caches(core, *arguments)
    hooks.install(core)
    return config


def _release_openmp() -> None:
    """A forked child would wait for ever for the OpenMP threads of the thread that forked it, so end them first.

    A vision model's image processor starts them while vLLM is configured. This can go once libgomp survives a fork.
    """
    with suppress(AttributeError):  # This torch has no OpenMP.
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_HARD)


def _computed_tokens(core: Any) -> int:
    """This changes with each step that does any work. It can go once vLLM's health check notices a stall."""
    return sum(request.num_computed_tokens for request in core.scheduler.running)


def _init_with_more_threads(manager: Any, config: Any) -> None:
    """vLLM has one thread for grammars to every two cores, so on a small host one schema waits for another's.

    This can go once that number is a setting.
    """
    _init_grammar_manager(manager, config)
    manager.executor = ThreadPoolExecutor(config.scheduler_config.max_num_seqs)


def _skip_validation(*_: Any, **__: Any) -> None:
    """vLLM would compile each request's schema on the event loop, and `grammar.py` has already checked it.

    This can go once vLLM does that in a thread.
    """


def _allow_beside_speculation(*_: Any) -> None:
    """vLLM refuses `min_p` and `logit_bias` there. V2 serves both, and so does V1 with `sampling/speculation.py`.

    This can go once vLLM takes them.
    """


def _accept_unless_failed(grammar: Any, request_id: str, tokens: list[int]) -> bool:
    """A grammar at a dead end, or past its budget for one step, allows only the end token, and vLLM calls that success.

    This can go once vLLM fails such a request.
    """
    return not grammar.ll_matcher.is_error() and bool(_accept_tokens(grammar, request_id, tokens))


os.register_at_fork(before=_release_openmp)
