"""The tensors of a safetensors file, read without torch, whose import takes seconds."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

# numpy has no bfloat16, so every float type is read as unsigned integers of its width.
_FLOATS = {"F32": "<u4", "F16": "<u2", "BF16": "<u2"}


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def peak(self) -> float:
        """The largest magnitude in a float tensor, or NaN if it holds one."""
        import numpy as np

        bits = np.fromfile(self.path, _FLOATS[self.dtype], math.prod(self.shape), offset=self.offset)
        largest = (bits << 1).max() >> 1  # Without their sign, floats sort as their bits do.
        if self.dtype == "F16":
            return float(np.uint16(largest).view(np.float16))
        return float(np.uint32(int(largest) << (16 if self.dtype == "BF16" else 0)).view(np.float32))


def read_header(path: Path) -> dict[str, Tensor]:
    """Raise `ValueError` if the file is not whole."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # The library checks the header, but hides offsets.
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except SafetensorError as error:
        raise ValueError(str(error)) from None
    header.pop("__metadata__", None)
    return {
        name: Tensor(path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }
