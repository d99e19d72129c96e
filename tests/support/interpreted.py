"""A worker extension that lets the V2 model runner sample under Triton's interpreter, scheduled as on a GPU."""

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.engine.core import EngineCore
from vllm.v1.sample.ops import topk_topp_sampler

from engine.backend.vllm.cpu.worker import Extension

__all__ = ["Extension"]

# This is the one kernel that the interpreter can't run.
topk_topp_sampler.apply_top_k_top_p_triton = topk_topp_sampler.apply_top_k_top_p_pytorch

_configure = CpuPlatform.check_and_update_config


def _keep_async_scheduling(config):
    wanted = config.scheduler_config.async_scheduling
    _configure(config)
    config.scheduler_config.async_scheduling = wanted


CpuPlatform.check_and_update_config = staticmethod(_keep_async_scheduling)


_step_with_batch_queue = EngineCore.step_with_batch_queue


def _announce_overlap(core):
    if core.batch_queue and not vars(core).get("announced"):
        core.announced = True
        print("Steps overlap.", flush=True)
    return _step_with_batch_queue(core)


EngineCore.step_with_batch_queue = _announce_overlap
