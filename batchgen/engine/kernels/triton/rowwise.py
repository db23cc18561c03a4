"""The kernels that take each token on its own: norms and the gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.interface import Activation
from batchgen.engine.kernels.triton.launch import launch, power_of_two, sigmoid

_GATE_BLOCK = 1024


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    assert residual is None or residual.is_contiguous()
    x, width = x.contiguous(), x.shape[-1]
    out, block = torch.empty_like(x), power_of_two(width)
    launch(
        *(_add_rms_norm, (x.numel() // width,), x, residual, weight, out, epsilon),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return out


def gate(x: Tensor, activation: Activation) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _GATE_BLOCK))
    launch(_gate, grid, x.contiguous(), out, ACTIVATION=activation, WIDTH=width, BLOCK=_GATE_BLOCK)
    return out


@triton.jit
def _add_rms_norm(x, residual, weight, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0)
        tl.debug_barrier()  # threads may hold copies of one value, and each must read it before any writes
        tl.store(residual + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon)
    tl.store(out + at, total * scale * tl.load(weight + columns, inside, 0.0), inside)


@triton.jit
def _gate(x, out, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    left = tl.load(x + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    right = tl.load(x + row * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        opened = left * sigmoid(left)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        opened = left * sigmoid(1.5957691216057308 * (left + 0.044715 * left * left * left))
    else:
        opened = sigmoid(left)
    tl.store(out + row * WIDTH + columns, opened * right, inside)
