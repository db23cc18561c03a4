"""The product with a 4-bit matrix, each block of which is unpacked on its way to the tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.packed import Packed
from batchgen.engine.kernels.triton.launch import dot, launch

# With few rows, narrow blocks keep more multiprocessors reading. With many, more rows share each unpacking.
FEW_ROWS = 64
_FEW = {"BLOCK_ROWS": 32, "BLOCK_COLUMNS": 32, "num_warps": 2}
_MANY = {"BLOCK_ROWS": 128, "BLOCK_COLUMNS": 128, "num_warps": 8}
_STEP = 64  # inputs at a time, unless a group has fewer


class Int4Linear:
    def __init__(self, weight: Packed, bias: Tensor | None, device: torch.device) -> None:
        self._columns, self._group = weight.shape[0], weight.group
        offsets = torch.zeros(self._columns) if bias is None else bias.float()
        tensors = weight.words, weight.scales.T, weight.lows.T, offsets
        self._tensors = [tensor.contiguous().to(device) for tensor in tensors]
        self._order = None if weight.order is None else weight.order.to(device)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous() if self._order is None else x.index_select(1, self._order)
        (rows, depth), columns = x.shape, self._columns
        out, block = x.new_empty(rows, columns), _FEW if rows <= FEW_ROWS else _MANY
        grid = triton.cdiv(rows, block["BLOCK_ROWS"]), triton.cdiv(columns, block["BLOCK_COLUMNS"])
        launch(
            *(_multiply_int4, grid, x, *self._tensors, out, rows, columns),
            DEPTH=depth,
            GROUP=self._group,
            STEP=min(self._group, _STEP),
            **block,
        )
        return out


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_int4(
    x, words, scales, lows, bias, out, num_rows, num_columns,
    DEPTH: tl.constexpr, GROUP: tl.constexpr,
    STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_inside, column_inside = rows[:, None] < num_rows, columns < num_columns
    eight = tl.arange(0, 8)
    shifts = eight % 4 * 8 + eight // 4 * 4
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        inputs = start + tl.arange(0, STEP)[None, :]
        given = tl.load(x + rows[:, None] * DEPTH + inputs, row_inside & (inputs < DEPTH), 0.0)
        at = start // 8 + tl.arange(0, STEP // 8)[None, :]
        packed = tl.load(
            words + columns[:, None] * (DEPTH // 8) + at, column_inside[:, None] & (at < DEPTH // 8), 0
        )
        values = tl.reshape(packed[:, :, None] >> shifts[None, None, :] & 15, (BLOCK_COLUMNS, STEP))
        own = start // GROUP * num_columns + columns
        scale, low = tl.load(scales + own, column_inside, 0.0), tl.load(lows + own, column_inside, 0.0)
        weights = values.to(tl.float32) * scale[:, None] + low[:, None]
        total = dot(given, tl.trans(weights.to(given.dtype)), total)
    total += tl.load(bias + columns, column_inside, 0.0)[None, :]
    tl.store(out + rows[:, None] * num_columns + columns[None, :], total, row_inside & column_inside[None, :])
