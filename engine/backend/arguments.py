"""Settings, a checkpoint and a device -> vLLM's environment and arguments."""

import os
from dataclasses import dataclass

import psutil

from ..request import Json
from ..settings import Device, Settings
from ..weights.formats import Checkpoint

_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM refuses these in float16.
_GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    device: Device
    gpus: int = 0
    capability: tuple[int, ...] = (0, 0)
    bfloat16: bool = False


def environment(settings: Settings, device: Device) -> dict[str, str]:
    """Defaults for variables that vLLM and torch read when they are imported."""
    arguments = settings.engine_args
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CONFIGURE_LOGGING": "0"}
    if arguments.get("nnodes", 1) == 1 and not {"ray"} & {
        str(arguments.get(name)) for name in ("distributed_executor_backend", "data_parallel_backend")
    }:
        variables["VLLM_HOST_IP"] = "127.0.0.1"
    if settings.cache_dir or settings.runpod_volume:
        variables["VLLM_CACHE_ROOT"] = str(settings.hub_cache / "spout/vllm")
    if device == "gpu":
        # It is compiled with nvcc at the first start, and never serves a request with a seed, which all of ours have.
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    else:
        workers = 1
        for name in _PARALLEL_SIZES:
            workers *= size if isinstance(size := arguments.get(name), int) and size > 0 else 1
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
        variables |= {
            # vLLM would keep one core from the model, and put a lone worker in a process of its own.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(max(1, cores // workers)),
            # By default, threads spin so long for each other that any other work on the machine all but stops them.
            "GOMP_SPINCOUNT": "5000",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
    return variables


def engine_arguments(settings: Settings, checkpoint: Checkpoint, hardware: Hardware, metrics: bool) -> Json:
    arguments: Json = {
        "served_model_name": settings.model_name,
        "tokenizer_mode": "hf",
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": settings.max_model_len or -1,  # -1 is the most that fits.
        "max_num_seqs": settings.max_concurrency + settings.max_mixes,  # A mix takes two.
        "enable_prefix_caching": True,
        "max_logprobs": -1,
        "generation_config": "vllm",  # A checkpoint's sampling defaults would apply to /v1 alone.
        "disable_log_stats": not metrics,
        # Left free, small models pad JSON with blanks until they reach the token limit.
        "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
    }
    if checkpoint.format in ("plain", "awq", "gptq", "compressed-tensors"):
        # The files that were checked, even where Mistral's own format lies beside them.
        arguments |= {"config_format": "hf", "load_format": "hf"}
    if checkpoint.legacy_quantization:
        arguments["hf_overrides"] = {"quantization_config": checkpoint.quantization}
    if settings.quantization not in (None, "8bit"):
        arguments["quantization"] = settings.quantization
    on_device = _gpu_arguments if hardware.device == "gpu" else _cpu_arguments
    arguments |= on_device(settings, checkpoint, hardware)
    if settings.dtype:
        arguments["dtype"] = settings.dtype
    return arguments | settings.engine_args | {"model": str(checkpoint.folder)}


def _gpu_arguments(settings: Settings, checkpoint: Checkpoint, hardware: Hardware) -> Json:
    """Marlin kernels and CUDA graphs are vLLM's defaults; it captures graphs according to `max_num_seqs`."""
    arguments: Json = {}
    if checkpoint.format in ("awq", "gptq") and checkpoint.config.get("model_type") not in _OVERFLOW_FLOAT16:
        arguments["dtype"] = "float16"  # That of their scales, whatever the config says.
    if settings.quantization == "8bit":
        # Per-channel FP8 needs FP8 arithmetic; older cards get the weight-only Marlin kernel.
        arguments["quantization"] = "fp8_per_channel" if hardware.capability >= (8, 9) else "fp8_per_tensor"
    if not settings.engine_args.keys() & set(_PARALLEL_SIZES):
        arguments["tensor_parallel_size"] = max(n for n in range(1, hardware.gpus + 1) if checkpoint.splits_into(n))
    return arguments


def _cpu_arguments(settings: Settings, checkpoint: Checkpoint, hardware: Hardware) -> Json:
    arguments: Json = {
        "dtype": "bfloat16" if hardware.bfloat16 else "float32",
        "enforce_eager": True,
        "block_size": 32,  # The least that its kernels take. Smaller blocks let prompts share more.
        "max_num_batched_tokens": max(512, 2 * settings.max_concurrency),  # Keeps a long prefill's steps short.
        "worker_extension_cls": f"{__package__}.cpu_worker.Extension",
    }
    if "gpu_memory_utilization" not in settings.engine_args:  # vLLM would take nearly all of the machine's memory.
        wanted = max(_GIB, 2 * checkpoint.weight_bytes)
        arguments["kv_cache_memory_bytes"] = min(wanted, psutil.virtual_memory().available // 4)
    if settings.quantization == "8bit":
        arguments["quantization"] = "spout_int8"
    return arguments
