"""`quantize: int8`: the same kernels with 8-bit matrix products. csrc/int8.h has the scheme."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.builds import WITH_INT8_DOT
from batchgen.engine.kernels.interface import Activation, Linear, OutputHead
from batchgen.engine.kernels.library import Library, arguments
from batchgen.engine.kernels.matrices import Matrix, offsets, readable
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels

ROTATION = 64

_Quantize = arguments("x out scales", "rows depth")


class NativeInt8Kernels(NativeKernels):
    def __init__(self, build: str, operands: torch.dtype) -> None:
        super().__init__(build, operands)
        self.name += "-int8"

    def bytes_per_weight(self, stored: torch.dtype) -> int:
        return 1

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return _int8_matrix(self.library, weight, bias, (self.dtype, self.dtype))

    def gated_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Linear:
        return _int8_matrix(self.library, weight, bias, (self.dtype, self.dtype), activation)

    def output_head(self, weight: Tensor) -> OutputHead:
        whole = _int8_matrix(self.library, weight, None, (self.dtype, torch.float32))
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


def _int8_matrix(
    library: Library,
    weight: Tensor,
    bias: Tensor | None,
    dtypes: tuple[torch.dtype, torch.dtype],
    activation: Activation | None = None,
) -> Matrix:
    weight, (columns, depth) = readable(weight), weight.shape
    rounded, scales = torch.empty(columns, depth + -depth % ROTATION, dtype=torch.int8), torch.empty(columns)
    quantize = library.function("quantize", weight.dtype)
    quantize(_Quantize(weight.data_ptr(), rounded.data_ptr(), scales.data_ptr(), columns, depth))
    by_column = [offsets(bias, columns), scales / ROTATION, rounded.sum(1, dtype=torch.int32)]
    symbol = "linear_int8_dot" if library.build in WITH_INT8_DOT else "linear_int8", *dtypes
    return Matrix(library, symbol, dtypes, rounded, by_column, activation, depth)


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
