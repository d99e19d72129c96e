"""A script for the image's Python. It starts an engine up to the fork, and prints what vLLM has derived by then."""

import json
import os
import shutil
from unittest.mock import patch

import torch

from engine import Engine, Settings
from engine.backend.vllm.environment import apply_environment
from engine.backend.vllm.worker_info import kernel_name


def kernels(config):
    """For one worker's share of the model's widest layers."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    shape, parts = config.model_config.hf_text_config, config.parallel_config.tensor_parallel_size
    width, inner = shape.hidden_size, shape.intermediate_size // parts
    options = {"bias": False, "params_dtype": config.model_config.dtype, "quant_config": config.quant_config}
    with (
        torch.device("meta"),
        patch("vllm.model_executor.parameter.get_tensor_model_parallel_rank", return_value=0),
        patch("vllm.model_executor.parameter.get_tensor_model_parallel_world_size", return_value=parts),
    ):
        layers = [
            ReplicatedLinear(*sizes, disable_tp=True, **options) for sizes in ((width, 2 * inner), (inner, width))
        ]
    return sorted(set(map(kernel_name, layers)))


def report(config, *_, **__):
    from vllm import envs
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    model, compilation = config.model_config, config.compilation_config
    with set_current_vllm_config(config):
        derived = {
            "dtype": str(model.dtype),
            "kernels": kernels(config),
            "attention": get_attn_backend(model.get_head_size(), model.dtype, "auto").get_name(),
            "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
            "batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "sequences": config.scheduler_config.max_num_seqs,
            "graph_sizes": compilation.cudagraph_capture_sizes,
            "graphs": compilation.cudagraph_mode.name,
            "compiles": bool(compilation.mode),
            "cache": envs.VLLM_CACHE_ROOT,
            "cache_key": str([config.compile_factors(), envs.compile_factors()]),
            "ninja": shutil.which("ninja"),
            "start_method": os.environ["VLLM_WORKER_MULTIPROC_METHOD"],
            "cuda_started": torch.cuda.is_initialized(),
        }
    print(json.dumps(derived), flush=True)
    os._exit(0)


if __name__ == "__main__":
    apply_environment(Settings(), "gpu")
    with patch("vllm.v1.engine.async_llm.AsyncLLM", report):
        Engine()
