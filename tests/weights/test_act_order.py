"""Act-order on real vLLM, against transformers on the same weights dequantised."""

import json

import pytest
import torch
from safetensors.torch import save_file

from engine.backend.vllm.cpu import has_v1_runner
from tests.support import checkpoints, models

from .agreement import ON_CPU, QUESTION, TOLERANCE, assert_agrees, gpu_only, linear_kernels, start

pytestmark = [pytest.mark.small_model, pytest.mark.each_vllm]


@pytest.mark.parametrize(
    ("group", "bits"),
    [
        pytest.param(128, 4, id="128g"),
        pytest.param(32, 4, id="32g", marks=gpu_only("Machete leaves such groups to Marlin")),
        pytest.param(128, 8, id="8bit", marks=gpu_only("a CPU has no kernel for 8-bit GPTQ")),
    ],
)
def test_gptq(group, bits, tmp_path):
    reference = checkpoints.write_gptq(tmp_path, checkpoints.load_tiny(), act_order=True, group=group, bits=bits)
    with start(tmp_path) as engine:
        assert_agrees(engine, reference)
        assert group != 32 or linear_kernels(engine) == ["MarlinLinearKernel"]


@pytest.mark.slow
@pytest.mark.skipif(not has_v1_runner(), reason="a GPU always compiles, and the interpreter never does")
def test_gptq_when_compiled(tmp_path):
    reference = checkpoints.write_gptq(tmp_path, checkpoints.load_tiny(), act_order=True)
    with start(tmp_path, {"enforce_eager": False}) as engine:
        assert_agrees(engine, reference)


@pytest.mark.slow
def test_compressed_tensors_on_two_workers_where_there_is_room(tmp_path):
    reference = checkpoints.write_compressed_tensors(tmp_path, checkpoints.load_tiny(), act_order=True)
    workers = 2 if ON_CPU else min(2, torch.cuda.device_count())
    with start(tmp_path, {"tensor_parallel_size": workers}) as engine:
        assert_agrees(engine, reference)


def write_adapter(folder, model, rank=8):
    """A random LoRA in peft's format, which is also merged into the model."""
    tensors = {}
    for name, layer in checkpoints.linear_layers(model).items():
        down = (torch.randn(rank, layer.in_features) / layer.in_features**0.5).half()
        up = (torch.randn(layer.out_features, rank) / 10).half()
        layer.weight += up.float() @ down.float()
        tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    targets = sorted({name.rpartition(".")[2] for name in checkpoints.linear_layers(model)})
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))


def top_logprobs(engine, ids, adapter):
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.lora.request import LoRARequest

    async def generate():
        params, lora = SamplingParams(max_tokens=1, logprobs=20), LoRARequest("adapter", 1, str(adapter))
        outputs = engine.model.backend.llm.generate(tokens_input(ids), params, "adapted", lora_request=lora)
        return [output async for output in outputs][-1]

    return {token: entry.logprob for token, entry in engine.submit(generate()).result().outputs[0].logprobs[0].items()}


@pytest.mark.slow
def test_an_adapter_gets_its_inputs_in_their_own_order(tmp_path):
    reference = checkpoints.write_gptq(tmp_path / "base", checkpoints.load_tiny(), act_order=True)
    with start(tmp_path / "base", {"enable_lora": True}) as engine:
        assert_agrees(engine, reference)
        write_adapter(tmp_path / "adapter", reference)
        ids = models.prompt_ids(QUESTION)
        found = top_logprobs(engine, ids, tmp_path / "adapter")
    expected = reference(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=TOLERANCE)
