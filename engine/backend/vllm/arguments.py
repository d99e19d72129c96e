"""Settings, a checkpoint and a device -> vLLM's engine arguments."""

from ...request.limits import MAX_IMAGES
from ...request.types import Json
from ...settings import Settings
from ...weights.adapter_base import EMBEDDING_ARGUMENT
from ...weights.context import model_context
from ...weights.fetch import Prepared
from ...weights.formats import Checkpoint
from ...weights.shape import language_config
from . import cpu
from .cgroup import usable_memory
from .environment import PARALLEL_SIZES
from .hardware import Hardware
from .nodes import has_nodes
from .speculation import speculation_arguments

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")  # vLLM refuses these in float16.
_GRAPH_SIZE_ARGUMENTS = {"cudagraph_capture_sizes", "max_cudagraph_capture_size"}
_LARGEST_GRAPH = 512  # vLLM's own limit.
_GIB = 2**30


def engine_arguments(settings: Settings, checkpoint: Checkpoint, hardware: Hardware, metrics: bool) -> Json:
    context = model_context(checkpoint.config, settings.engine_args)
    arguments: Json = {
        "served_model_name": settings.model_name,
        "tokenizer_mode": "hf",
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": settings.max_model_len or context.max_model_len,
        "max_num_seqs": settings.max_concurrency + settings.max_mixes,  # A mix takes two sequences.
        "enable_prefix_caching": True,
        "generation_config": "vllm",  # Spout reads the checkpoint's defaults itself.
        "disable_log_stats": not metrics,
        # If any whitespace is allowed, small models pad JSON with it until they reach the token limit.
        "structured_outputs_config": {"backend": "guidance", "disable_any_whitespace": True},
        # A vision model reserves memory for the largest input of each kind that it may get.
        "limit_mm_per_prompt": {"image": MAX_IMAGES, "video": 0, "audio": 0},
        "mm_processor_cache_gb": 1,  # The front process and the core each keep this much. vLLM's default is 4.
    }
    if isinstance(checkpoint, Prepared):
        if checkpoint.tokenizer != checkpoint.folder:
            arguments["tokenizer"] = str(checkpoint.tokenizer)
        arguments |= _adapter_arguments(checkpoint)
    if checkpoint.format in ("plain", "awq", "gptq", "compressed-tensors"):
        # With "auto", vLLM would prefer files in Mistral's own format, which Spout has not checked.
        arguments |= {"config_format": "hf", "load_format": "hf"}
    if settings.quantization not in (None, "8bit"):
        arguments["quantization"] = settings.quantization
    on_device = _gpu_arguments if hardware.device == "gpu" else _cpu_arguments
    arguments |= on_device(settings, checkpoint, hardware)
    if has_nodes(settings.engine_args) and not settings.engine_args.keys() & set(PARALLEL_SIZES):
        arguments["pipeline_parallel_size"] = settings.engine_args["nnodes"]  # Stages need the least of the network.
    if settings.dtype:
        arguments["dtype"] = settings.dtype
    if isinstance(checkpoint, Prepared):
        arguments |= speculation_arguments(settings, checkpoint, hardware.device, arguments | settings.engine_args)
    arguments |= settings.engine_args | {"model": str(checkpoint.folder)}
    if context.hf_overrides:
        arguments["hf_overrides"] = context.hf_overrides
    if checkpoint.legacy_quantization:
        arguments["hf_overrides"] = {"quantization_config": checkpoint.quantization} | context.hf_overrides
    return arguments | _graph_sizes(arguments) if hardware.device == "gpu" else cpu.known_arguments(arguments)


def _adapter_arguments(prepared: Prepared) -> Json:
    if not prepared.max_loras:
        return {}
    return {
        "enable_lora": True,
        "max_lora_rank": prepared.max_lora_rank,
        "max_loras": prepared.max_loras,
        EMBEDDING_ARGUMENT: bool(prepared.base and prepared.base.adapts_embeddings),
        "max_cpu_loras": len(prepared.adapters) + prepared.max_loras,  # The deployment's adapters all stay loaded.
    }


def _graph_sizes(arguments: Json) -> Json:
    """Capture CUDA graphs up to the largest batch that decodes. vLLM goes on to twice that, for short prefills."""
    compilation, largest = arguments.get("compilation_config"), arguments["max_num_seqs"]
    given = arguments.keys() | (compilation.keys() if isinstance(compilation, dict) else set())
    # Speculation and the performance modes have their own rules for these sizes.
    if given & {*_GRAPH_SIZE_ARGUMENTS, "speculative_config", "performance_mode"}:
        return {}
    if not isinstance(largest, int) or not isinstance(compilation, dict | None) or largest >= _LARGEST_GRAPH:
        return {}
    sizes = [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, _LARGEST_GRAPH, 16)) if size < largest]
    return {"cudagraph_capture_sizes": [*sizes, largest]}


def _gpu_arguments(settings: Settings, checkpoint: Checkpoint, hardware: Hardware) -> Json:
    """vLLM chooses the kernels for attention and for quantised weights."""
    arguments: Json = {}
    if checkpoint.format in ("awq", "gptq") and not _needs_bfloat16(checkpoint, hardware):
        arguments["dtype"] = "float16"  # Their scales are stored in float16.
    if settings.quantization == "8bit":
        # Per-channel FP8 needs FP8 arithmetic; older cards get the weight-only Marlin kernel.
        arguments["quantization"] = "fp8_per_channel" if hardware.capability >= (8, 9) else "fp8_per_tensor"
    if not settings.engine_args.keys() & set(PARALLEL_SIZES):
        models = [checkpoint, *([checkpoint.draft] if isinstance(checkpoint, Prepared) and checkpoint.draft else [])]
        sizes = (size for size in range(1, hardware.gpus + 1) if all(model.splits_into(size) for model in models))
        arguments["tensor_parallel_size"] = max(sizes)
    return arguments


def _needs_bfloat16(checkpoint: Checkpoint, hardware: Hardware) -> bool:
    """A model that was trained in bfloat16 can have activations that overflow float16."""
    configs = (checkpoint.config, language_config(checkpoint.config))
    saved_as_bfloat16 = any(config.get(key) == "bfloat16" for config in configs for key in ("dtype", "torch_dtype"))
    return checkpoint.config.get("model_type") in _OVERFLOW_FLOAT16 or (
        saved_as_bfloat16 and hardware.capability >= (8, 0)
    )


def _cpu_arguments(settings: Settings, checkpoint: Checkpoint, hardware: Hardware) -> Json:
    arguments: Json = {
        "dtype": "bfloat16" if hardware.bfloat16 else "float32",
        "enforce_eager": True,
        "skip_mm_profiling": True,  # The KV cache's size is set below, and profiling an image takes many seconds.
        "block_size": 32,  # The smallest that the CPU kernels take. Smaller blocks give more prefix cache hits.
        # This keeps a long prefill's steps short, and has room for a draft token in each sequence.
        "max_num_batched_tokens": max(512, 2 * (settings.max_concurrency + settings.max_mixes)),
        "worker_extension_cls": f"{__package__}.cpu.worker.Extension",
    }
    if "gpu_memory_utilization" not in settings.engine_args:  # vLLM would take nearly all of the machine's memory.
        wanted = max(_GIB, 2 * checkpoint.weight_bytes)
        arguments["kv_cache_memory_bytes"] = min(wanted, usable_memory() // 4)
    if settings.quantization == "8bit":
        arguments["quantization"] = "spout_int8"
    return arguments
