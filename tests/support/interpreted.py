"""A vLLM plugin that lets the GPU's model runner work under Triton's interpreter, scheduled as on a GPU."""


def install():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.sample.ops import topk_topp_sampler

    # The older build's kernels lack this one, and the interpreter can't run the GPU's.
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    configure, step = CpuPlatform.check_and_update_config, EngineCore.step_with_batch_queue

    def configure_as_on_a_gpu(config):
        wanted = config.scheduler_config.async_scheduling
        configure(config)
        config.scheduler_config.async_scheduling = wanted
        config.kernel_config.enable_jit_warmup = False  # The interpreter compiles nothing.

    def announce_overlap(core):
        if core.batch_queue and not vars(core).get("announced"):
            core.announced = True
            print("Steps overlap.", flush=True)
        return step(core)

    CpuPlatform.check_and_update_config = staticmethod(configure_as_on_a_gpu)
    EngineCore.step_with_batch_queue = announce_overlap
