"""A reader for ExLlamaV2's EXL2 matrices. docs/models.md describes the format."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

PARTS = ("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm", "q_perm")


def _unpack(words: NDArray[np.generic], bits: int) -> NDArray[np.uint8]:
    """Read each row of 32-bit words as one little-endian stream of `bits`-wide values."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
    count = stream.shape[1] // bits
    fields = stream[:, : count * bits].reshape(len(words), count, bits)
    values = np.zeros((len(words), count), dtype=np.uint8)
    for bit in range(bits):
        values |= fields[:, :, bit] << bit
    return values


def dequantise(parts: Mapping[str, NDArray[np.generic]], outputs: int | None) -> NDArray[np.float16]:
    """One matrix as (outputs, inputs). `outputs` cuts off the columns that pad it to a multiple of 32."""
    words, order = parts["q_weight"], parts["q_invperm"].astype(np.int64)
    groups = parts["q_groups"].view(np.uint16).reshape(-1, 2).tolist()
    # Rounded to float16 at each step, as ExLlamaV2's kernels do.
    steps = (_unpack(parts["q_scale"], 4).astype(np.float16) + 1) ** 2
    scales = steps * (parts["q_scale_max"].astype(np.float16) / np.float16(256))[:, None]

    weight = np.empty((words.shape[1], len(order)), dtype=np.float16)
    ends = [start for _, start in groups[1:]] + [len(words)]
    row = 0
    for (bits, start), end, scale in zip(groups, ends, scales, strict=True):
        values = _unpack(words[start:end].T, bits)[:, : len(order) - row].astype(np.float32)
        weight[:, row : row + values.shape[1]] = (values - 2 ** (bits - 1)) * scale[:, None]
        row += values.shape[1]
    if row != len(order):
        raise ValueError(f"its groups hold {row} rows, not {len(order)}")
    return np.take(weight[:outputs], order, axis=1)
