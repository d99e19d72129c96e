"""A worker extension that makes the worker fail on a prompt of 100 tokens or more."""

from vllm.v1.worker.cpu_worker import CPUWorker

from engine.backend.vllm.cpu.worker import Extension

__all__ = ["Extension"]

execute_model = CPUWorker.execute_model


def execute_or_fail(worker, step):
    if step.total_num_scheduled_tokens >= 100:
        raise RuntimeError("a kernel failed")
    return execute_model(worker, step)


CPUWorker.execute_model = execute_or_fail
