import pytest
import torch

from engine.settings import installed_device


@pytest.mark.skipif(installed_device() != "cpu", reason="a change to the CPU worker")
def test_the_cpu_workers_quick_filter_equals_vllms():
    from engine.backend.vllm.cpu.v1 import speed

    logits = torch.randn(6, 3000, generator=torch.Generator().manual_seed(0)) * 3
    k, p = torch.tensor([1, 50, 1024, 2000, 3000, 3000]), torch.tensor([1, 0.95, 0.5, 0.9, 0.8, 1])
    expected = speed._filter_by_sorting(logits.clone(), k, p).softmax(-1)
    torch.testing.assert_close(speed._filter_top(logits, k, p).softmax(-1), expected)
