"""The native kernels' matrix products. csrc/product.h has the layout."""

import ctypes
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.interface import Activation
from batchgen.engine.kernels.library import Library, address, arguments

ACTIVATIONS = get_args(Activation)  # in the order of the enum in csrc/rowwise.h

Product = arguments("x norm panels bias scales sums factors out order", "rows depth columns activation group")
_RoundRows = arguments("x out", "rows depth")
_BLOCK, _HEADER = 768, 2  # the layout of a row in csrc/int16.h


class Matrix:
    """A weight in panels, and the kernel that multiplies by it."""

    def __init__(
        self,
        library: Library,
        symbol: tuple[Any, ...],
        dtypes: tuple[torch.dtype, torch.dtype],
        weight: Tensor,
        by_column: list[Tensor],
        activation: Activation | None,
        depth: int,
        factors: Tensor | None = None,
    ) -> None:
        """`dtypes` are the input's and the result's. `by_column` is the bias, and for int8 two more."""
        self._library, self._symbol, self._depth, self._factors = library, symbol, depth, factors
        self._multiply = library.function(*symbol)
        self._width = width = library.constant("tile_columns")
        self._given, self._result = dtypes
        self._columns = len(weight) // 2 if activation else len(weight)
        self._activation = ACTIVATIONS.index(activation) if activation else -1
        words, *by_column = (
            _grouped(x, width, gated=bool(activation)) for x in (weight.view(torch.int32), *by_column)
        )
        self._tensors = [words.transpose(1, 2).contiguous(), *by_column]
        self._addresses = [*(tensor.data_ptr() for tensor in self._tensors), None, None][:4]
        self._addresses.append(None if factors is None else factors.data_ptr())

    def __call__(self, x: Tensor) -> Tensor:
        rows, depth = x.shape
        assert depth == self._depth
        out = torch.empty(rows, self._columns, dtype=self._result)
        if rows:
            self._multiply(self.arguments(address(x, self._given), out.data_ptr(), rows))
        return out

    @property
    def kernel(self) -> int:
        return self._library.pointer(*self._symbol)

    @property
    def takes_norm(self) -> bool:
        """Whether its kernel, which rounds each row anyway, can normalise it on the way."""
        return str(self._symbol[0]).startswith(("linear_int8", "linear_int16"))

    def arguments(self, x: int = 0, out: int = 0, rows: int = 0) -> ctypes.Structure:
        return Product(
            x, None, *self._addresses, out, None, rows, self._depth, self._columns, self._activation
        )

    def restricted(self, columns: Tensor) -> "Matrix":
        """Some of its columns on the same kernel, so that each comes out bit for bit the same."""
        panel, lane = columns // self._width, columns % self._width
        words, *by_column = (tensor[panel, ..., lane] for tensor in self._tensors)
        dtypes = self._given, self._result
        return Matrix(self._library, self._symbol, dtypes, words, by_column, None, self._depth, self._factors)


def float_matrix(
    library: Library,
    weight: Tensor,
    bias: Tensor | None,
    dtypes: tuple[torch.dtype, torch.dtype],
    activation: Activation | None = None,
) -> Matrix:
    given, result = dtypes
    weight = (weight if weight.dtype == torch.bfloat16 else weight.to(given)).contiguous()
    offset = torch.zeros(len(weight)) if bias is None else bias.to(given).float()
    symbol = "linear", given, weight.dtype, result
    return Matrix(library, symbol, dtypes, weight, [offset], activation, weight.shape[1])


def int16_matrix(
    library: Library,
    weight: Tensor,
    bias: Tensor | None,
    dtypes: tuple[torch.dtype, torch.dtype],
    activation: Activation | None = None,
) -> Matrix:
    weight, (columns, depth) = readable(weight), weight.shape
    words = (depth + -depth % library.constant("lanes")) // 2 + -(-depth // _BLOCK) * _HEADER
    rounded, symbol = torch.empty(columns, words, dtype=torch.int32), ("linear_int16", *dtypes)
    round_rows = library.function("round_rows", weight.dtype)
    round_rows(_RoundRows(weight.data_ptr(), rounded.data_ptr(), columns, depth))
    return Matrix(library, symbol, dtypes, rounded, [offsets(bias, columns)], activation, depth)


def readable(weight: Tensor) -> Tensor:
    """As the kernels that round it take it."""
    return (weight if weight.dtype == torch.bfloat16 else weight.float()).contiguous()


def offsets(bias: Tensor | None, columns: int) -> Tensor:
    return torch.zeros(columns) if bias is None else bias.to(torch.float32, copy=True)


def _grouped(columns: Tensor, width: int, *, gated: bool) -> Tensor:
    """[columns, ...] -> [panels, width, ...], where a gated panel has its gates and then their values."""
    if gated:
        return torch.cat([_grouped(half, width // 2, gated=False) for half in columns.chunk(2)], dim=1)
    if missing := -len(columns) % width:
        columns = functional.pad(columns, (0, 0) * (columns.dim() - 1) + (0, missing))
    return columns.reshape(-1, width, *columns.shape[1:])
