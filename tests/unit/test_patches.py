"""A failure here means that vLLM has changed where Spout patches it. See whether that patch can go.

These read vLLM's files, because importing a patch changes vLLM for the rest of the process.
"""

import ast
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from engine.settings import installed_device

VLLM = Path(find_spec("vllm").origin).parent


def source(path, name):
    """The code of the first function or class of this name, without comments or docstrings."""
    node = next(node for node in ast.walk(ast.parse((VLLM / path).read_bytes())) if getattr(node, "name", "") == name)
    for inner in ast.walk(node):
        if isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(inner):
            inner.body[0] = ast.Pass()
    return ast.unparse(node)


# The patch; where vLLM has the fault; code that shows it; and code that would show a fix.
FAULTS = [
    ("_adopt", "v1/engine/core.py", "run_engine_core", "EngineCoreProc(", "prctl"),
    ("_core_main's store", "utils/network_utils.py", "get_file_store_init_method", "vllm_dist_", "unlink"),
    ("temporary_sockets", "utils/network_utils.py", "get_open_zmq_ipc_path", "VLLM_RPC_BASE_PATH", "len("),
    ("_initialize_in_phases", "v1/engine/utils.py", "wait_for_engine_startup", "'READY'", "phase"),
    ("_computed_tokens", "v1/engine/async_llm.py", "check_health", "if self.errored", "await"),
    (
        "_init_with_more_threads",
        "v1/structured_output/__init__.py",
        "StructuredOutputManager",
        "(multiprocessing.cpu_count() + 1) // 2",
        "envs.",
    ),
    ("start_beside", "v1/engine/utils.py", "launch_core_engines", "wait_for_engine_startup(", "await"),
    ("empty_pool", "renderers/hf.py", "HfRenderer", "renderer_num_workers + 1", "lazy"),
    ("make_stats", "v1/core/sched/scheduler.py", "make_stats", "SchedulerStats(", "interval"),
    ("_skip_validation", "v1/engine/async_llm.py", "add_request", "self.input_processor.process_inputs(", "to_thread"),
    ("_allow_beside_speculation", "sampling_params.py", "_validate_spec_decode", "self.logit_bias", "use_v2"),
    (
        "restore_v1_processors",
        "v1/sample/logits_processor/__init__.py",
        "build_logitsprocs",
        "LogitsProcessors([MinTokensLogitsProcessor(",
        "MinPLogitsProcessor",
    ),
    (
        "verify_v2_by_sampling",
        "v1/worker/gpu/spec_decode/rejection_sampler.py",
        "_verify",
        "rejection_sample(processed_logits, draft_logits, verify_draft_sampled, cu_num_logits, pos, idx_mapping, ",
        "gumbel_sample",
    ),
    ("Delivery", "v1/core/sched/scheduler.py", "update_from_output", "EngineCoreOutput(", "stream_interval"),
    ("GrammarCompiler", "v1/structured_output/backend_guidance.py", "compile_grammar", "LLMatcher(", "limits"),
    ("_accept_unless_failed", "v1/structured_output/backend_guidance.py", "accept_tokens", "is_stopped()", "is_error"),
    ("SpoutScheduler", "v1/core/sched/scheduler.py", "schedule", "self._reserve_prefill_lookahead(", "guidance"),
    ("sampling hooks, V1", "v1/sample/sampler.py", "forward", "self.apply_logits_processors(", "hook"),
    ("sampling hooks, V2", "v1/worker/gpu/model_runner.py", "sample", "self.sampler(logits, input_batch)", "hook"),
    (
        "ActOrderGPTQConfig",
        "model_executor/layers/quantization/utils/gptq_utils.py",
        "normalize_and_validate_gptq_desc_act",
        "(desc_act=True) is no longer supported",
        "g_idx",
    ),
    (
        "ActOrderCompressedTensorsConfig",
        "model_executor/layers/quantization/compressed_tensors/compressed_tensors.py",
        "_quantization_scheme_map_from_config",
        "(actorder={weight_quant.actorder!r}) is no longer supported",
        "g_idx",
    ),
    ("VllmBackend.close", "v1/engine/core_client.py", "BackgroundResources", "close_sockets(", "ctx.term("),
    (
        "cpu _warm_up",
        "v1/worker/cpu_model_runner.py",
        "warming_up_model",
        "CompilationMode.NONE",
        "intermediate_tensors",
    ),
    ("cpu _sample_sparing_seeds", "v1/worker/gpu_model_runner.py", "_bookkeeping_sync", "gen.set_offset(", "get_state"),
    ("cpu _skipping_the_base", "lora/ops/torch_ops/lora_ops.py", "bgmv_expand_slice", "[lora_indices_tensor]", "-1"),
    ("cpu _for_each_draft", "utils/cpu_triton_utils.py", "_expand_kernel_impl", "_ensure_int64(output)", "copy_"),
    (
        "cpu _only_where_faster",
        "model_executor/kernels/linear/mixed_precision/cpu.py",
        "can_implement",
        "is_cpu()",
        "act_type",
    ),
    ("cpu Int4Kernel", "model_executor/kernels/linear/mixed_precision/cpu.py", "can_implement", "is_cpu()", "avx512"),
    (
        "cpu _dispatch_half",
        "model_executor/layers/utils.py",
        "dispatch_cpu_unquantized_gemm",
        "layer.cpu_linear =",
        ".half()",
    ),
    (
        "cpu _repack_awq",
        "model_executor/layers/quantization/auto_awq.py",
        "_convert_awq_to_standard_format",
        "qw.unsqueeze(-1) >> shifts",
        "is_cpu",
    ),
    ("cpu _filter_top", "v1/sample/ops/topk_topp_sampler.py", "apply_top_k_top_p_pytorch", "logits.sort(", ".topk("),
    ("cpu _count_greater", "v1/sample/ops/logprobs.py", "batched_count_greater_than", "@torch.compile", "is_cpu"),
    (
        "cpu install_fast_paths",
        "model_executor/layers/attention/attention.py",
        "Attention",
        "self.use_direct_call",
        "is_cpu",
    ),
]


@pytest.mark.parametrize(("path", "name", "fault", "fix"), [row[1:] for row in FAULTS], ids=[row[0] for row in FAULTS])
def test_vllm_still_has_the_fault(path, name, fault, fix):
    code = source(path, name)
    assert fault in code and fix not in code


def test_the_core_still_imports_the_web_api_for_one_isinstance():
    code = (VLLM / "v1/structured_output/__init__.py").read_text()
    assert "\nfrom vllm.parser.engine.adapters import ParserEngineReasoningAdapter\n" in code
    assert code.count("ParserEngineReasoningAdapter") == 2 and "isinstance(reasoner, ParserEngine" in code


@pytest.mark.skipif(installed_device() != "cpu", reason="the patch is for the CPU worker")
def test_vars_of_llvmlites_library_still_fails():
    assert "vars(value)" in (VLLM / "triton_utils/dispatcher.py").read_text()
    program = "from llvmlite.binding import ffi; vars(ffi.lib).get('kernel')"
    assert "AttributeError" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_a_fork_after_openmp_still_hangs():
    """The alarm ends a child that waits for threads that it doesn't have."""
    program = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(10**6).exp()
if os.fork() == 0:
    signal.alarm(1)
    torch.ones(10**6).exp()
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "-14\n"
