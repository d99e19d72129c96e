import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.weights.exl2 import dequantise
from tests.support.checkpoints import pack_exl2

groups = st.tuples(st.sampled_from([2, 3, 4, 5, 6, 8]), st.sampled_from([32, 64, 128]))


@given(st.lists(groups, min_size=1, max_size=5), st.integers(1, 70), st.integers(0, 99))
def test_reader_undoes_the_writer(plan, outputs, seed):
    random = np.random.default_rng(seed)
    weight = random.normal(size=(outputs, sum(rows for _, rows in plan))).astype(np.float32)
    parts, expected = pack_exl2(weight, sorted(plan, reverse=True), random)
    assert np.array_equal(dequantise(parts, outputs), expected)
    assert np.abs(expected - weight).max() < np.abs(weight).max() / 2 ** (min(plan)[0] - 2)


def test_a_matrix_worked_out_from_the_format():
    """At 3 bits, row 10 straddles two words. A scale code of 7 means (8 / 16) ** 2 of the maximum."""
    words = np.zeros((3, 8), dtype=np.uint32)
    words[0, 0], words[1, 0] = 0b11 << 30 | 0b101, 0b1
    parts = {
        "q_weight": words.view(np.int32),
        "q_scale": np.array([[7]], dtype=np.int32),
        "q_scale_max": np.array([2], dtype=np.float16),
        "q_groups": np.array([3, 0], dtype=np.int16),
        "q_invperm": np.roll(np.arange(32, dtype=np.int32), 1),
    }
    assert dequantise(parts, 1).tolist() == [[-2, 0.5, *[-2] * 9, 1.5, *[-2] * 20]]


@pytest.mark.skipif(not torch.cuda.device_count(), reason="exllamav2 needs CUDA")
def test_reader_equals_exllamav2():
    extension = pytest.importorskip("exllamav2.ext")
    random = np.random.default_rng(0)
    plan = [(8, 32), (6, 32), (5, 64), (4, 128), (3, 128), (2, 128)]
    parts, _ = pack_exl2(random.normal(size=(250, 512)).astype(np.float32), plan, random)
    tensors = {name: torch.from_numpy(part).cuda() for name, part in parts.items()}
    tensors["q_perm"] = tensors["q_invperm"].argsort().int()
    scratch, theirs = (torch.empty((512, 256), dtype=torch.half, device="cuda") for _ in range(2))
    extension.exllamav2_ext.reconstruct(extension.make_q_matrix(tensors, scratch), theirs)
    np.testing.assert_allclose(dequantise(parts, None), theirs.T.cpu().numpy(), rtol=2e-3, atol=1e-6)
