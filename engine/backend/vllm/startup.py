"""Starting vLLM: quickly, quietly, and with a short reason when it fails."""

import asyncio
import dataclasses
import gc
import logging
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import psutil

from ...request.errors import SetupError, SpoutError
from ...request.types import Json
from ...runtime.processes import fatal_signal, kill_with_descendants
from ...settings import Device, Settings, installed_device
from ...weights.cache import cache_roots
from ...weights.fetch import Prepared, prepare
from ...weights.formats import read_json
from ...weights.read_ahead import reading_ahead
from ...weights.tokenizer import tokenizer_folder
from . import cpu
from .arguments import engine_arguments
from .cgroup import usable_memory
from .compile_cache import reuse_compiled
from .environment import apply_environment, spans_hosts, temporary_sockets
from .hardware import check_gpu, check_shared_memory, find_hardware
from .logs import EngineLog
from .nodes import has_nodes, tell_workers
from .phases import PHASES, Phases, StallDetector, work_done
from .speculation import choose_speculation, draft_costs

if TYPE_CHECKING:
    from .client import VllmBackend

log = logging.getLogger("spout")
T = TypeVar("T")

_POLL_SECONDS = 0.5
_FROZEN_AT_IMPORT = gc.get_freeze_count()
# A start changes the environment and patches vLLM, both for the whole process.
_ONE_AT_A_TIME = threading.Lock()


class Startup:
    """One start of vLLM, on a loop that runs in another thread. Call `load` inside the `with` block."""

    def __init__(self, settings: Settings, loop: asyncio.AbstractEventLoop) -> None:
        self._settings = settings
        self._loop = loop
        self._loop_clock = time.CLOCK_PROCESS_CPUTIME_ID
        self._processes: set[BaseProcess] = set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_ONE_AT_A_TIME)
            stack.enter_context(temporary_sockets(self._settings.engine_args))
            self._cleanup = stack.pop_all()
        self.phases = Phases()
        self._earlier_cores, self._earlier_children = _vllm_processes(), set(psutil.Process().children(recursive=True))
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._cleanup.close()
        if not failure:
            self.phases.finish()

    def load(
        self,
        with_tokenizer: Callable[[Any, int, set[int], Prepared], T],
        on_failure: Callable[[str], None],
        metrics: bool,
    ) -> tuple[T, "VllmBackend"]:
        """`with_tokenizer` is called while the weights load, also with the vocabulary's size and the end tokens."""
        settings, device = self._settings, installed_device()
        if settings.node_rank:
            raise SetupError("SPOUT_NODE_RANK is for `spout serve` on the other nodes. Only the first takes requests.")
        apply_environment(settings, device)
        self._log = EngineLog(settings.verbose)
        if gc.get_freeze_count() > _FROZEN_AT_IMPORT:  # A closed engine would otherwise stay frozen in memory.
            gc.unfreeze()
            gc.collect()
        collecting = gc.isenabled()
        gc.disable()  # Importing vLLM makes millions of objects that last, and scanning them takes seconds.
        try:
            if device == "gpu":
                check_gpu(find_hardware(device))  # An unfit host fails before the weights are downloaded.
            self.phases.enter("fetch")
            checkpoint = self._fetch(device)
            log.info("Loading %s on the %s.", settings.model_name, device.upper())
            with reading_ahead(checkpoint.files, usable_memory() // 2):
                self.phases.enter("imports")
                import_vllm(device)
                self.phases.enter("configure")
                arguments = engine_arguments(settings, checkpoint, find_hardware(device), metrics)
                if has_nodes(arguments):
                    tell_workers(settings, checkpoint, arguments)
                    log.info("Waiting for the other nodes: run `spout serve --node-rank N` on each.")
                made, backend = self._supervise(self._launch(arguments, checkpoint, with_tokenizer, on_failure))
            self.phases.enter("warmup")
            self._warm_up(backend, checkpoint)
        except BaseException as error:
            with closing(self._log):
                if isinstance(error, Exception) and not isinstance(error, SpoutError):
                    raise self._explain(error) from error
                raise
        finally:
            (gc.enable if collecting else gc.disable)()
        self._log.silence()
        return made, backend

    def _fetch(self, device: Device) -> Prepared:
        """During a download, another thread does all the work that needs no weights."""
        settings = self._settings
        with ThreadPoolExecutor(1, "spout-start") as background:
            background.submit(reuse_compiled, settings.hub_cache)
            rehearse = partial(_rehearse, settings, device)
            return prepare(settings, device, while_downloading=lambda folder: background.submit(rehearse, folder))

    async def _launch(
        self,
        arguments: Json,
        checkpoint: Prepared,
        with_tokenizer: Callable[[Any, int, set[int], Prepared], T],
        on_failure: Callable[[str], None],
    ) -> tuple[T, "VllmBackend"]:
        """Runs on the engine's thread. The core is forked from it, and Linux ends the core when that thread ends."""
        from vllm.tokenizers import cached_tokenizer_from_config
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.executor import Executor

        from .client import VllmBackend
        from .overlap import start_beside
        from .patches.compile_key import key_by_content
        from .patches.core import Patches, fit_context_to_memory, install

        self._loop_clock = time.pthread_getcpuclockid(threading.get_ident())
        config = configure(arguments)
        if not self._settings.max_model_len and "max_model_len" not in self._settings.engine_args:
            fit_context_to_memory(config)
        if config.parallel_config.enable_batch_sharded_sampling:
            raise SetupError("SPOUT_ENGINE_ARGS: enable_batch_sharded_sampling would part the two halves of a mix")
        device = installed_device()
        if not spans_hosts(arguments):  # Workers on other hosts may not have Spout's classes.
            check_shared_memory(config.parallel_config.world_size)
            if device == "gpu":
                key_by_content(config, checkpoint, arguments)
        tokenizer = cached_tokenizer_from_config(config.model_config)
        make = partial(
            with_tokenizer, tokenizer, config.model_config.get_vocab_size(), checkpoint.end_tokens, checkpoint
        )
        full_context = config.model_config.max_model_len

        self.phases.enter("load")
        speculation = choose_speculation(self._settings, checkpoint, device)
        install((device == "cpu" and cpu.patches()) or Patches(), draft_costs(speculation, device), self._log.path)
        gc.freeze()  # The collector would otherwise touch, and so copy, the pages that the fork shares.
        gc.enable()
        stats = not arguments["disable_log_stats"]
        start = partial(AsyncLLM, config, Executor.get_class(config), stats, log_requests=False)
        count = config.parallel_config.data_parallel_size_local
        llm, made = start_beside(start, make, lambda: len(self._cores()) >= count, self._kill)
        backend = VllmBackend(llm, self._cores(), self._log, speculation, self._settings.stall_timeout, on_failure)
        if backend.context < full_context:
            log.warning("Memory allows a context of %d tokens, not the model's %d.", backend.context, full_context)
        return made, backend

    def _cores(self) -> list[BaseProcess]:
        return [process for process in _vllm_processes() - self._earlier_cores if process.name.startswith("EngineCore")]

    def _kill(self) -> None:
        kill_with_descendants(_vllm_processes() - self._earlier_cores)

    def _supervise(self, launch: Coroutine[Any, Any, T]) -> T:
        """Wait for the launch, and end it if it stalls or the caller is interrupted."""
        launching: Future[T] = asyncio.run_coroutine_threadsafe(launch, self._loop)
        detector = StallDetector(self._settings.stall_timeout)
        watching = not spans_hosts(self._settings.engine_args)  # Work on another host can't be seen from here.
        try:
            while not wait([launching], _POLL_SECONDS).done:
                self._processes |= _vllm_processes() - self._earlier_cores
                self.phases.follow(self._log.text())
                started = set(psutil.Process().children(recursive=True)) - self._earlier_children
                work = time.clock_gettime(self._loop_clock) + work_done(started)
                if watching and detector.stalled(work, _POLL_SECONDS):
                    raise TimeoutError(
                        f"it made no progress for {self._settings.stall_timeout:g} s (SPOUT_STALL_TIMEOUT)."
                    )
        except BaseException:
            self._kill()
            raise
        self.phases.follow(self._log.text())
        return launching.result()

    def _warm_up(self, backend: "VllmBackend", checkpoint: Prepared) -> None:
        """Run one request, so that the sampler's kernels compile, or fail, before any caller's does."""
        try:
            self._supervise(backend.warm_up(list(checkpoint.adapters.values())))
        except BaseException:
            backend.halt("The start failed.")
            wait([asyncio.run_coroutine_threadsafe(backend.close(), self._loop)], 10)
            raise

    def _explain(self, error: Exception) -> SetupError:
        own = str(error).partition("[type=")[0]  # pydantic goes on to quote its whole input.
        cause = own if isinstance(error, TimeoutError) else f"{type(error).__name__}: {own}"
        if "See root cause above" in own:
            cause = self._log.first_error() or fatal_signal(self._processes) or cause
        message = f"vLLM could not start while {PHASES[self.phases.current]}: {' '.join(cause.split())[:600]}"
        if not self._settings.verbose and (text := self._log.text()):
            with tempfile.NamedTemporaryFile("w", prefix="spout-", suffix=".log", delete=False) as saved:
                saved.write(text)
            message += f"\nIts log is in {saved.name}; SPOUT_VERBOSE=1 shows it as it runs."
        return SetupError(message)


def import_vllm(device: Device) -> None:
    if device == "cpu":
        cpu.start_import()
    import_module("vllm.v1.engine.async_llm")
    import_module(".patches.inspection", __package__).install()


def _rehearse(settings: Settings, device: Device, folder: Path) -> None:
    """Fill vLLM's caches: its imports, what it knows of the model's class, and the tokenizer.

    `folder` has no weights yet. Any error is left for the real start to meet and explain.
    """
    import_vllm(device)
    for name in (".client", ".patches.core", *[".cpu.worker"] * (device == "cpu")):
        import_module(name, __package__)
    from vllm.config import ModelConfig
    from vllm.tokenizers import cached_tokenizer_from_config

    with_code, roots = settings.trust_remote_code, cache_roots(settings.hub_cache)
    tokenizer = tokenizer_folder([folder], read_json(folder / "config.json"), roots, with_code)
    options = {"tokenizer": str(tokenizer), "tokenizer_mode": "hf", "config_format": "hf"}
    # vLLM remembers what it has found at a path, so this one is spelt differently from the real start's.
    cached_tokenizer_from_config(ModelConfig(f"{folder}/.", trust_remote_code=with_code, **options))


def _vllm_processes() -> set[BaseProcess]:
    return {child for child in multiprocessing.active_children() if child.name.startswith(("EngineCore", "VLLM"))}


def configure(arguments: Json) -> Any:
    """vLLM's whole config, with the defaults that its own server gets."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    # Without a model, vLLM would look its default one up, which fails when the Hub is offline.
    defaults = AsyncEngineArgs(model=arguments["model"])
    if unknown := arguments.keys() - {field.name for field in dataclasses.fields(defaults)}:
        raise SetupError(f"SPOUT_ENGINE_ARGS: vLLM has no engine argument named {', '.join(sorted(unknown))}")
    if "worker_extension_cls" in arguments:
        import_module(arguments["worker_extension_cls"].rpartition(".")[0])  # It may register a quantisation.
    # JSON can only give a dict where vLLM wants one of its config classes.
    configs = {
        name: type(getattr(defaults, name))(**value)
        for name, value in arguments.items()
        if isinstance(value, dict) and dataclasses.is_dataclass(getattr(defaults, name))
    }
    return AsyncEngineArgs(**arguments | configs).create_engine_config(UsageContext.OPENAI_API_SERVER)
