"""Starting vLLM: quickly, quietly, and with a short reason when it fails."""

import asyncio
import ctypes
import dataclasses
import gc
import logging
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..request import Json, SetupError, SpoutError
from ..settings import Device, Settings, installed_device
from ..weights.fetch import prepare
from .arguments import Hardware, engine_arguments, environment
from .logs import EngineLog

if TYPE_CHECKING:
    from ..model import Model

log = logging.getLogger("spout")


def start(
    settings: Settings, loop: asyncio.AbstractEventLoop, on_failure: Callable[[str], None], metrics: bool
) -> "Model":
    device = installed_device()
    for name, value in environment(settings, device).items():
        os.environ.setdefault(name, value)
    engine_log = EngineLog(settings.verbose)
    began = time.perf_counter()
    collecting = gc.isenabled()
    gc.disable()  # Importing vLLM makes millions of objects that last, and scanning them takes seconds.
    try:
        if device == "gpu":
            find_hardware(device)  # Before a download of gigabytes.
        with ThreadPoolExecutor(1) as background:
            checkpoint = prepare(settings, device, while_downloading=lambda: background.submit(_import_vllm))
        log.info("Loading %s on the %s.", settings.model_name, device.upper())
        fetched = time.perf_counter()
        _import_vllm()
        imported = time.perf_counter()
        arguments = engine_arguments(settings, checkpoint, find_hardware(device), metrics)
        launch = _launch(settings, arguments, checkpoint.end_tokens, engine_log, on_failure)
        model = asyncio.run_coroutine_threadsafe(launch, loop).result()
    except SpoutError:
        raise
    except Exception as error:
        raise _explain(error, engine_log) from error
    finally:
        (gc.enable if collecting else gc.disable)()
    engine_log.silence()
    ready = time.perf_counter()
    phases = (ready - began, fetched - began, imported - fetched, ready - imported)
    log.info("Loaded in %.1f s: weights %.1f s, imports %.1f s, engine %.1f s.", *phases)
    return model


def _import_vllm() -> None:
    import_module("vllm.v1.engine.async_llm")


def find_hardware(device: Device) -> Hardware:
    import torch

    if device == "cpu":
        try:
            ctypes.CDLL("libnuma.so.1")
        except OSError:
            raise SetupError("vLLM's CPU build needs libnuma. Install it: apt-get install libnuma1") from None
        return Hardware(device, bfloat16=torch.cpu._is_avx512_bf16_supported())
    # Both go through NVML, as starting CUDA here would rule out a fork.
    if not (gpus := torch.cuda.device_count()):
        raise SetupError(
            "This is the GPU install, and it finds no NVIDIA GPU. Check nvidia-smi and Docker's --gpus, "
            "or use the CPU install: SPOUT_DEVICE=cpu ./spout"
        )
    from vllm.platforms import current_platform

    return Hardware(device, gpus, tuple(current_platform.get_device_capability() or (0, 0)))


async def _launch(
    settings: Settings, arguments: Json, end_tokens: set[int], engine_log: EngineLog, on_failure: Callable[[str], None]
) -> "Model":
    """Runs on the engine's thread, which has never used OpenMP, so that the core can be forked from it."""
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.executor import Executor

    from ..model import Model
    from . import quirks
    from .client import Backend

    config = _configure(arguments)
    tokenizer = cached_tokenizer_from_config(config.model_config)
    model = Model(settings, tokenizer, config.model_config.get_vocab_size(), end_tokens)
    full_context = config.model_config.max_model_len

    quirks.install(engine_log.path)
    gc.freeze()  # The collector would otherwise touch, and so copy, the pages that the fork shares.
    gc.enable()
    llm = AsyncLLM(config, Executor.get_class(config), not arguments["disable_log_stats"], log_requests=False)
    model.backend = Backend(llm, engine_log, settings.stall_timeout, on_failure)
    if model.backend.context < full_context:
        log.warning("Memory allows a context of %d tokens, not the model's %d.", model.backend.context, full_context)
    return model


def _configure(arguments: Json) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs

    defaults = AsyncEngineArgs()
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
    return AsyncEngineArgs(**arguments | configs).create_engine_config()


def _explain(error: Exception, engine_log: EngineLog) -> SetupError:
    own = str(error).partition("[type=")[0]  # pydantic goes on to quote its whole input.
    cause = (engine_log.first_error() if "See root cause above" in own else None) or f"{type(error).__name__}: {own}"
    message = f"vLLM could not start: {' '.join(cause.split())[:600]}"
    if text := engine_log.text():
        with tempfile.NamedTemporaryFile("w", prefix="spout-", suffix=".log", delete=False) as saved:
            saved.write(text)
        message += f"\nIts log is in {saved.name}; SPOUT_VERBOSE=1 shows it as it runs."
    return SetupError(message)
