"""One launch multiplies every token by each of its experts, and the host never learns the routing.

A *pair* is a token with one of its experts. The pairs are sorted by expert, and each expert's run is cut
into tiles of rows. torch's own grouped product loops over the experts on the host on GPUs before Hopper.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.mixture import Gate, Stack
from batchgen.engine.kernels.triton.launch import dot, launch

FEW_ROWS, MANY_ROWS = 16, 64  # in a tile
_BLOCK_COLUMNS, _BLOCK_DEPTH = 128, 64
_BLOCK_EXPERTS = 256


class GroupedExperts:
    def __init__(self, up: Stack, gate: Gate, down: Stack, dtype: torch.dtype, device: torch.device) -> None:
        def moved(stack: Stack) -> Stack:
            biases = None if stack.biases is None else stack.biases.to(device, dtype).contiguous()
            return Stack(stack.weights.to(device, dtype).contiguous(), biases)

        self._up, self._gate, self._down = moved(up), gate, moved(down)
        self._numbers = torch.arange(len(up.weights) + 1, dtype=torch.int32, device=device)

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts, order = chosen.flatten().int().sort()
        starts = torch.searchsorted(experts, self._numbers, out_int32=True)
        inner = self._gate(_multiply(x, self._up, order, starts, None))
        outputs = _multiply(inner, self._down, order, starts, shares.float().contiguous())
        return outputs.view(*chosen.shape, x.shape[1]).sum(1)


def _multiply(x: Tensor, stack: Stack, order: Tensor, starts: Tensor, shares: Tensor | None) -> Tensor:
    """A row for each pair. `x` has one for each token, or for each pair."""
    (experts, columns, depth), pairs = stack.weights.shape, len(order)
    out = x.new_empty(pairs, columns)
    rows = FEW_ROWS if pairs <= FEW_ROWS * experts else MANY_ROWS
    programs = (pairs // rows + experts) * triton.cdiv(columns, _BLOCK_COLUMNS)
    launch(
        *(grouped_product, (programs,), x.contiguous(), stack.weights, stack.biases, order, starts, shares),
        *(out, experts, pairs // max(len(x), 1)),
        COLUMNS=columns,
        DEPTH=depth,
        BLOCK_ROWS=rows,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
        BLOCK_DEPTH=_BLOCK_DEPTH,
        BLOCK_EXPERTS=_BLOCK_EXPERTS,
        num_stages=3,
    )
    return out


@triton.jit(
    do_not_specialize=["num_experts", "pairs_per_row"], do_not_specialize_on_alignment=["biases", "shares"]
)
def grouped_product(
    x,
    weights,
    biases,
    order,
    starts,
    shares,
    out,
    num_experts,
    pairs_per_row,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
):
    """Expert e has the pairs `order[starts[e] : starts[e + 1]]`.

    Its tiles are numbered from `starts[e] // BLOCK_ROWS + e`, which leaves room for them all without a sum
    over the other experts. Neighbouring programs have the same tile, and so find its inputs in the cache.
    """
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    tile = tl.program_id(0) // ACROSS
    expert = tl.full([], -1, tl.int32)
    for low in range(0, num_experts, BLOCK_EXPERTS):
        each = low + tl.arange(0, BLOCK_EXPERTS)
        first_tiles = tl.load(starts + each, each < num_experts, 0) // BLOCK_ROWS + each
        expert += tl.sum(((each < num_experts) & (first_tiles <= tile)).to(tl.int32))
    start, stop = tl.load(starts + expert), tl.load(starts + expert + 1)
    first = start + (tile - expert - start // BLOCK_ROWS) * BLOCK_ROWS

    if first < stop:
        rows = first + tl.arange(0, BLOCK_ROWS)
        pairs = tl.load(order + tl.minimum(rows, stop - 1))
        columns = tl.program_id(0) % ACROSS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        neurons = expert.to(tl.int64) * COLUMNS + tl.minimum(columns, COLUMNS - 1)
        inputs, matrix = x + (pairs // pairs_per_row * DEPTH)[:, None], weights + (neurons * DEPTH)[None, :]
        total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
        for done in range(0, DEPTH, BLOCK_DEPTH):
            depths = done + tl.arange(0, BLOCK_DEPTH)
            left = tl.load(inputs + depths[None, :], depths[None, :] < DEPTH, 0.0)
            total = dot(left, tl.load(matrix + depths[:, None], depths[:, None] < DEPTH, 0.0), total)
        if biases is not None:
            total += tl.load(biases + neurons).to(tl.float32)[None, :]
        if shares is not None:
            total *= tl.load(shares + pairs)[:, None]
        inside = (rows < stop)[:, None] & (columns < COLUMNS)[None, :]
        tl.store(out + pairs[:, None] * COLUMNS + columns[None, :], total, inside)
