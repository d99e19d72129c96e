"""A worker extension that lets the V2 model runner sample under Triton's interpreter."""

from vllm.v1.sample.ops import topk_topp_sampler

from engine.backend.vllm.cpu.worker import Extension

__all__ = ["Extension"]

# This is the one kernel that the interpreter can't run.
topk_topp_sampler.apply_top_k_top_p_triton = topk_topp_sampler.apply_top_k_top_p_pytorch
