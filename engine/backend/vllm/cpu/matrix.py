"""A linear layer's weights, packed for the kernel of `codegen`."""

import ctypes

import torch

from .codegen import LANES, STEP, KernelArguments, kernel

# torch has loaded OpenMP, so these are the threads that its own kernels use.
_on_all_threads = ctypes.CDLL(None).GOMP_parallel
_on_all_threads.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_on_all_threads.restype = None

_FLOAT32 = torch.float32


def unsupported_shape(outputs: int, inputs: int, group: int = -1) -> str | None:
    """Why the kernel can't take this shape, or None if it can. A group of -1 is all of the inputs."""
    group = group if group > 0 else inputs
    if outputs % LANES or group % STEP or inputs % group:
        return (
            f"on a CPU, a layer needs a multiple of {LANES} outputs, and inputs in whole groups of a multiple of "
            f"{STEP}; this one has {outputs} outputs, and {inputs} inputs in groups of {group}"
        )
    return None


class PackedMatrix:
    """Multiplies in float32, and is not thread-safe. Each tensor given to the constructor has a row for each output.

    With 16 bits, `values` are float16. With 4 or 8 they are int32 words of unsigned numbers, lowest first, and a
    weight is `(number - zero) * scale`, with a column of `scales` and `zeros` for each group of inputs.
    """

    def __init__(
        self, bits: int, values: torch.Tensor, scales: torch.Tensor | None = None, zeros: torch.Tensor | None = None
    ) -> None:
        self.outputs, self._inputs = len(values), values.shape[1] * values.element_size() * 8 // bits
        group = self._inputs // (1 if scales is None else scales.shape[1])
        if reason := unsupported_shape(self.outputs, self._inputs, group):
            raise ValueError(reason)
        parts = [values] if scales is None or zeros is None else [values, scales.float(), zeros.byte()]
        self.tensors = [part.unflatten(0, (-1, LANES)).transpose(1, 2).contiguous() for part in parts]
        addresses = (part.data_ptr() for part in self.tensors)
        self._arguments = KernelArguments(0, 0, *addresses, inputs=self._inputs, outputs=self.outputs, group=group)
        self._call = (kernel(bits).address, ctypes.addressof(self._arguments), 0, 0)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`x @ weights.T + bias`, like `torch.nn.functional.linear`."""
        shape = x.shape
        if shape[-1] != self._inputs:
            raise ValueError(f"rows of {shape[-1]} can't enter a layer of {self._inputs} inputs")
        if len(shape) != 2 or x.dtype is not _FLOAT32 or not x.is_contiguous():
            rows = x.reshape(-1, self._inputs).float().contiguous()
            return self.multiply(rows, bias).to(x.dtype).view(*shape[:-1], self.outputs)
        arguments, y = self._arguments, x.new_empty((shape[0], self.outputs))
        arguments.x, arguments.y, arguments.rows = x.data_ptr(), y.data_ptr(), shape[0]
        _on_all_threads(*self._call)
        return y if bias is None else y.add_(bias)
