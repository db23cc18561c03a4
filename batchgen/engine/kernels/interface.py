"""What a set of kernels offers. Activations are [tokens, width] in the set's `dtype`."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from batchgen.engine.batch import Batch


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int
    dim: int
    scale: float


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...


class OutputHead(Protocol):
    def __call__(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        """Float32 logits for the listed tokens or for all, in the same arithmetic either way."""


class PagedAttention(Protocol):
    """One layer's attention, together with its pages."""

    def __call__(self, qkv: Tensor, rotation: Tensor, batch: Batch, queries: Tensor) -> Tensor:
        """Rotate, store the keys and values, make the batch's copies, and then attend.

        `qkv` is [T, (query + 2 * key_value) * dim]. `rotation` is float32 [T, dim]: the cosines, then
        the sines. The result is [len(queries), query * dim], for the tokens that `queries` lists.
        """


class Kernels(Protocol):
    name: str
    dtype: torch.dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear: ...

    def output_head(self, weight: Tensor) -> OutputHead: ...

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `x` to `residual` in place, and return the normalised sum. Both it and `weight` are float32."""

    def silu_mul(self, x: Tensor) -> Tensor:
        """SiLU of the left half of `x`, times the right half."""
