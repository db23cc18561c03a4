"""The native kernels' matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.interface import Linear, OutputHead
from batchgen.engine.kernels.library import Library, address, arguments
from batchgen.engine.kernels.onednn import OneDnnLinear, has_onednn_bf16

_Linear = arguments("x panels out", "rows depth columns")


class Matrices:
    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._use_onednn = library.build == "avx512_bf16" and dtype == torch.bfloat16 and has_onednn_bf16()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self._use_onednn:  # it also has AMX, where the processor does
            return OneDnnLinear(weight, bias)
        matrix, dtype = PackedMatrix(self._library, self._dtype, weight), self._dtype
        if bias is None:
            return lambda x: matrix(x, None).to(dtype).contiguous()
        offset = bias.to(dtype).float()
        return lambda x: (matrix(x, None) + offset).to(dtype).contiguous()

    def output_head(self, weight: Tensor) -> OutputHead:
        return PackedMatrix(self._library, self._dtype, weight)


class PackedMatrix:
    """A weight matrix in the panels of csrc/linear.h. Its products are float32."""

    def __init__(self, library: Library, dtype: torch.dtype, weight: Tensor) -> None:
        if weight.dtype != torch.bfloat16:
            weight = weight.to(dtype)
        self._dtype = dtype
        self._width = library.constant("tile_columns")
        self._columns, self._depth = weight.shape
        self._multiply = library.function("linear", dtype, weight.dtype)
        self._panels = in_panels(weight.contiguous().view(torch.int32), self._width)

    def __call__(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        panels, columns = self._panels, self._columns
        if tokens is not None:
            # A smaller matrix through the same kernel, so that each logit comes out bit for bit the same.
            panels, columns = (
                in_panels(panels[tokens // self._width, :, tokens % self._width], self._width),
                len(tokens),
            )
        rows, depth = hidden.shape
        assert depth == self._depth
        out = torch.empty(rows, len(panels) * self._width, dtype=torch.float32)
        if rows:
            x = address(hidden, self._dtype)
            self._multiply(_Linear(x, panels.data_ptr(), out.data_ptr(), rows, depth, columns))
        return out if out.shape[1] == columns else out[:, :columns]


def in_panels(words: Tensor, width: int) -> Tensor:
    """[columns, words] -> [panels, words, width]"""
    if missing := -len(words) % width:
        words = functional.pad(words, (0, 0, 0, missing))
    return words.reshape(-1, width, words.shape[1]).transpose(1, 2).contiguous()
