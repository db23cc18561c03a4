"""`quantize: int8`: the same kernels with 8-bit matrix products. csrc/int8.h has the scheme."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.builds import WITH_INT8_DOT
from batchgen.engine.kernels.interface import Linear, OutputHead
from batchgen.engine.kernels.library import Library, address, arguments
from batchgen.engine.kernels.matrices import in_panels
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels

ROTATION = 64

_Quantize = arguments("x out scales", "rows depth")
_LinearInt8 = arguments("x panels scales sums bias out", "rows depth columns")


class NativeInt8Kernels(NativeKernels):
    def __init__(self, build: str, dtype: torch.dtype) -> None:
        super().__init__(build, dtype)
        self.name += "-int8"

    def bytes_per_weight(self, stored: torch.dtype) -> int:
        return 1

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return Int8Matrix(self.library, weight, bias, self.dtype, self.dtype)

    def output_head(self, weight: Tensor) -> OutputHead:
        whole = Int8Matrix(self.library, weight, None, self.dtype, torch.float32)
        return _exact_when_few(whole, super().output_head(weight))


class ReferenceInt8Kernels(ReferenceKernels):
    """The same rounding in floating point: an oracle, and no faster than unquantized."""

    name = "reference-int8"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        rounded, offset = _rounded(weight), None if bias is None else bias.float()
        return lambda x: functional.linear(_rounded(x), rounded, offset).to(self.dtype)

    def output_head(self, weight: Tensor) -> OutputHead:
        rounded = _rounded(weight)
        return _exact_when_few(lambda x: functional.linear(_rounded(x), rounded), super().output_head(weight))


class Int8Matrix:
    def __init__(
        self, library: Library, weight: Tensor, bias: Tensor | None, given: torch.dtype, result: torch.dtype
    ) -> None:
        self._columns, self._depth = columns, depth = weight.shape
        self._given, self._result = given, result
        name = "linear_int8_dot" if library.build in WITH_INT8_DOT else "linear_int8"
        self._multiply = library.function(name, given, result)

        weight = weight.contiguous() if weight.dtype == torch.bfloat16 else weight.float().contiguous()
        rounded, scales = (
            torch.empty(columns, depth + -depth % ROTATION, dtype=torch.int8),
            torch.empty(columns),
        )
        quantize = library.function("quantize", weight.dtype)
        quantize(_Quantize(weight.data_ptr(), rounded.data_ptr(), scales.data_ptr(), columns, depth))
        width = library.constant("tile_columns")
        by_column = (
            scales / ROTATION,
            rounded.sum(1, dtype=torch.int32),
            scales * 0 if bias is None else bias.float(),
        )
        self._tensors = [
            in_panels(rounded.view(torch.int32), width),
            *(functional.pad(values, (0, -columns % width)) for values in by_column),
        ]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]

    def __call__(self, x: Tensor) -> Tensor:
        rows, depth = x.shape
        assert depth == self._depth
        out = torch.empty(rows, self._columns, dtype=self._result)
        if rows:
            pointers = address(x, self._given), *self._addresses, out.data_ptr()
            self._multiply(_LinearInt8(*pointers, rows, depth, self._columns))
        return out


def _exact_when_few(whole: Linear, exact: OutputHead) -> OutputHead:
    """A choice among labels costs little and matters most. Its own mask decides its way, never its batch."""
    return lambda hidden, tokens: whole(hidden) if tokens is None else exact(hidden, tokens)


_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / ROTATION**0.5


def _rounded(x: Tensor) -> Tensor:
    padded = functional.pad(x.float(), (0, -x.shape[1] % ROTATION))
    rotated = (padded.unflatten(1, (-1, ROTATION)) @ _HADAMARD).flatten(1)
    scales = rotated.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
    rounded: Tensor = (rotated / scales).round() * scales
    return rounded
