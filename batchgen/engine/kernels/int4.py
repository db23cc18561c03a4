"""The native product with a 4-bit matrix. csrc/int4.h has the scheme and the layout."""

import ctypes

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.builds import WITH_INT8_DOT
from batchgen.engine.kernels.interface import Activation
from batchgen.engine.kernels.library import Library, address
from batchgen.engine.kernels.matrices import Matrix, offsets
from batchgen.engine.kernels.packed import Packed

_SLAB = 128


class Int4Matrix(Matrix):
    def __init__(
        self,
        library: Library,
        weight: Packed,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: Activation | None,
    ) -> None:
        kind, (columns, depth) = "_dot" if library.build in WITH_INT8_DOT else "", weight.shape
        symbol, by_column = (f"linear_int4{kind}", dtype), [offsets(bias, columns)]
        super().__init__(library, symbol, (dtype, dtype), _slabs(weight), by_column, activation, depth)
        self._group, self._order = weight.group, weight.order

    def arguments(self, x: int = 0, out: int = 0, rows: int = 0) -> ctypes.Structure:
        call = super().arguments(x, out, rows)
        call.group, call.order = (
            self._group,
            None if self._order is None else address(self._order, torch.int32),
        )
        return call


def _slabs(weight: Packed) -> Tensor:
    """Int32 [outputs, words]."""
    count, groups = -(-weight.shape[1] // _SLAB), _SLAB // weight.group
    own = torch.arange(count * groups).clamp(max=weight.scales.shape[1] - 1).view(count, groups)
    scales, lows, levels = weight.scales[:, own], weight.lows[:, own], []
    if groups > 1:
        highs = lows + 15 * scales  # a scale may be negative
        least, most = torch.minimum(lows, highs).amin(2, True), torch.maximum(lows, highs).amax(2, True)
        unit = ((most - least) / 255).clamp(min=1e-30)
        steps, starts = ((256 * x / unit).round().int() for x in (scales, lows - least))
        scales, lows, levels = unit, least, [steps & 0xFFFF | starts << 16]
    words = functional.pad(weight.words, (0, -weight.words.shape[1] % (_SLAB // 8))).unflatten(1, (count, -1))
    return torch.cat([scales.view(torch.int32), lows.view(torch.int32), *levels, words], dim=2).flatten(1)
