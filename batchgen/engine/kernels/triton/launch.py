"""What all the Triton kernels have in common."""

from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)


def launch(kernel: Any, /, *grid_and_arguments: Any, **constants: Any) -> None:
    grid, first, *rest = grid_and_arguments
    if all(grid):
        with torch.cuda.device_of(first):  # Triton launches on the calling thread's current GPU
            kernel[grid](first, *rest, **constants)


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << (size - 1).bit_length()


@triton.jit
def dot(left, right, total):
    if INTERPRETED:  # it would multiply the bits of bf16 as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def tanh(x):
    """libdevice has one, but the interpreter has no libdevice."""
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -size, size)
