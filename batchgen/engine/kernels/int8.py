"""`quantize: int8`: the same kernels with 8-bit matrix products. csrc/int8.h has the scheme."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.builds import WITH_INT8_ATTENTION, WITH_INT8_DOT, WITH_INT16
from batchgen.engine.kernels.interface import Activation, Linear, OutputHead
from batchgen.engine.kernels.library import arguments
from batchgen.engine.kernels.matrices import Matrix, offsets, readable
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels

ROTATION = 64
_LANES, _SPAN, _LONGEST_INPUT, _LONGEST_WEIGHT = 8, 32, 200, 160  # for sums in 16 bits

Smoothing = Callable[[Tensor], Tensor]  # from a weight to a float32 factor for each channel of its input

_Quantize = arguments("x factors out scales", "rows depth")


def no_smoothing(weight: Tensor) -> Tensor:
    return torch.ones(weight.shape[1])


class NativeInt8Kernels(NativeKernels):
    def __init__(self, build: str, operands: torch.dtype, smoothing: Smoothing = no_smoothing) -> None:
        super().__init__(build, operands)
        self.name += "-int8"
        self.quantized = True
        self._smoothing = smoothing

    def with_byte_cache(self) -> "NativeInt8Kernels":
        """With attention and its cache in 8 bits too, if this instruction set has that."""
        twin = NativeInt8Kernels(self.library.build, self.operands, self._smoothing)
        if self.library.build in WITH_INT8_ATTENTION:
            twin.cached = torch.int8
        return twin

    def bytes_per_weight(self, stored: torch.dtype) -> int:
        return 1

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._int8_matrix(weight, bias, self.dtype)

    def gated_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Linear:
        return self._int8_matrix(weight, bias, self.dtype, activation)

    def output_head(self, weight: Tensor) -> OutputHead:
        return _exact_when_few(self._int8_matrix(weight, None, torch.float32), super().output_head(weight))

    def reference(self) -> "ReferenceInt8Kernels":
        narrow_sums = self.library.build in WITH_INT16 - WITH_INT8_DOT
        return ReferenceInt8Kernels(self.dtype, self._smoothing, narrow_sums=narrow_sums)

    def _int8_matrix(
        self, weight: Tensor, bias: Tensor | None, result: torch.dtype, activation: Activation | None = None
    ) -> Linear:
        weight, (columns, depth), library = readable(weight), weight.shape, self.library
        kind, factors = "_dot" if library.build in WITH_INT8_DOT else "", self._smoothing(weight)
        rounded = torch.empty(columns, depth + -depth % ROTATION, dtype=torch.int8)
        inverses, scales = 1 / factors, torch.empty(columns)
        pointers = (tensor.data_ptr() for tensor in (weight, inverses, rounded, scales))
        library.function(f"quantize{kind}", weight.dtype)(_Quantize(*pointers, columns, depth))
        by_column = [offsets(bias, columns), scales / ROTATION, rounded.sum(1, dtype=torch.int32)]
        dtypes = self.dtype, result
        symbol = f"linear_int8{kind}", *dtypes
        return Matrix(library, symbol, dtypes, rounded, by_column, activation, depth, factors)


class ReferenceInt8Kernels(ReferenceKernels):
    """The same rounding in floating point: an oracle, and no faster than unquantized."""

    name = "reference-int8"
    quantized = True

    def __init__(
        self, dtype: torch.dtype, smoothing: Smoothing = no_smoothing, *, narrow_sums: bool = False
    ) -> None:
        super().__init__(dtype)
        self._smoothing, self._narrow_sums = smoothing, narrow_sums

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        product = self._product(weight, bias)
        return lambda x: product(x).to(self.dtype)

    def output_head(self, weight: Tensor) -> OutputHead:
        return _exact_when_few(self._product(weight, None), super().output_head(weight))

    def _product(self, weight: Tensor, bias: Tensor | None) -> Linear:
        factors, offset = self._smoothing(weight), offsets(bias, len(weight))
        rounded = self._rounded(weight / factors, is_weight=True)
        return lambda x: functional.linear(self._rounded(x * factors, is_weight=False), rounded, offset)

    def _rounded(self, x: Tensor, *, is_weight: bool) -> Tensor:
        padded = functional.pad(x, (0, -x.shape[1] % ROTATION))
        rotated = (padded.unflatten(1, (-1, ROTATION)) @ _HADAMARD).flatten(1)
        bounds = [rotated.abs() / 127]
        if self._narrow_sums:
            dealt = rotated.unflatten(1, (-1, ROTATION // _LANES, _LANES)).transpose(1, 2).flatten(1)
            lengths = dealt.unflatten(1, (-1, _SPAN // 4, 2, 2)).square().sum((2, 4)).sqrt().flatten(1)
            bounds.append(lengths / (_LONGEST_WEIGHT if is_weight else _LONGEST_INPUT))
            bounds += [rotated.abs().unflatten(1, (-1, 2)).sum(2) / 127] * is_weight
        scales = torch.cat(bounds, dim=1).amax(dim=1, keepdim=True).clamp(min=1e-21)
        rounded: Tensor = (rotated / scales).round() * scales
        return rounded


def _exact_when_few(whole: Linear, exact: OutputHead) -> OutputHead:
    """A choice among labels costs little and matters most. Its own mask decides its way, never its batch."""
    return lambda hidden, tokens: whole(hidden) if tokens is None else exact(hidden, tokens)


_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / ROTATION**0.5
