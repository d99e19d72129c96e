"""The CPU kernel, against torch on the same weights dequantised."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.backend.vllm.cpu.matrix import PackedMatrix
from tests.weights.agreement import cpu_only


def random_layer(bits, outputs, groups, group):
    if bits == 16:
        values = torch.randn(outputs, groups * group).half()
        return PackedMatrix(16, values), values.double()
    numbers = torch.randint(2**bits, (outputs, groups, group))
    scales, zeros = torch.randn(outputs, groups) / 2**bits, torch.randint(2**bits, (outputs, groups))
    words = (numbers.view(outputs, -1, 32 // bits) << torch.arange(0, 32, bits)).sum(-1).int()
    weights = (numbers - zeros[..., None]) * scales[..., None].double()
    return PackedMatrix(bits, words, scales, zeros), weights.flatten(1)


@pytest.mark.parametrize("bits", [4, 8, 16])
@given(
    rows=st.integers(0, 20) | st.sampled_from([191, 192, 193, 199, 400]),
    panels=st.integers(1, 7),
    groups=st.integers(1, 5),
    group=st.sampled_from([8, 24, 32, 128]),
    seed=st.integers(0, 2**31),
)
def test_products_are_right_and_the_same_in_any_batch(bits, rows, panels, groups, group, seed):
    torch.manual_seed(seed)
    matrix, weights = random_layer(bits, 16 * panels, groups, group)
    x, bias = torch.randn(rows, groups * group), torch.randn(16 * panels)
    product = matrix.multiply(x, bias)
    torch.testing.assert_close(product.double(), x.double() @ weights.T + bias, atol=3e-4, rtol=0)
    assert torch.equal(matrix.multiply(x[-1:], bias), product[-1:])


def test_any_shape_stride_and_type_of_input():
    torch.manual_seed(0)
    matrix, weights = random_layer(4, 32, 2, 32)
    x = torch.randn(3, 64, 5).bfloat16().transpose(1, 2)
    torch.testing.assert_close(matrix.multiply(x), (x.double() @ weights.T).bfloat16())


def test_shapes_that_would_read_past_the_weights_are_refused():
    with pytest.raises(ValueError, match="this one has 20 outputs"):
        random_layer(16, 20, 1, 32)
    with pytest.raises(ValueError, match="rows of 16 can't enter a layer of 32 inputs"):
        random_layer(16, 16, 1, 32)[0].multiply(torch.ones(2, 16))


@cpu_only("it patches vLLM's CPU worker")
@pytest.mark.parametrize("amx", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_vllms_four_bit_kernel_is_chosen_only_with_amx_and_bfloat16(cpu_worker, amx, dtype, monkeypatch):
    from vllm.scalar_type import scalar_types

    linear = cpu_worker.linear
    kernels = [linear.CPUWNA16LinearKernel, cpu_worker.Int4Kernel]
    monkeypatch.setitem(linear._POSSIBLE_KERNELS, cpu_worker.PlatformEnum.CPU, kernels)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    layer = linear.MPLinearLayerConfig((128, 64), (128, 64), scalar_types.uint4, dtype, 128, True)
    assert linear.choose_mp_linear_kernel(layer) is kernels[0 if amx and dtype == torch.bfloat16 else 1]
