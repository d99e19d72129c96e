"""vLLM's LoRA arithmetic on a CPU, as the worker patches it."""

import pytest
import torch

from tests.weights.agreement import cpu_only

pytestmark = cpu_only("it patches vLLM's CPU worker")


@pytest.mark.parametrize("is_prefill", [False, True])
@pytest.mark.parametrize("layer", ["linear", "embedding", "logits"])
def test_each_token_gets_its_own_adapter_and_the_base_gets_none(cpu_worker, layer, is_prefill):
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    torch.manual_seed(0)
    ids = (0, 2, 0, 1, 1)  # 0 is the base model.
    punica = PunicaWrapperCPU(8, 8, "cpu")
    punica.update_metadata(LoRAMapping(ids, ids, is_prefill), [1, 2], 2, 32)
    x, a, b, y = torch.randn(5, 16), torch.randn(2, 1, 4, 16), torch.randn(2, 1, 32, 4), torch.zeros(5, 32)
    shrunk = torch.stack([a[number - 1, 0] @ row for number, row in zip(ids, x, strict=True)])
    match layer:
        case "linear":
            punica.add_lora_linear(y, x, (a,), (b,), 1.0, (32,))
        case "embedding":
            punica.add_lora_embedding(y, shrunk, b)
        case "logits":
            punica.add_lora_logits(y, x, a, b, 1.0)
    for number, row, added in zip(ids, shrunk, y, strict=True):
        torch.testing.assert_close(added, b[number - 1, 0] @ row if number else torch.zeros(32))
