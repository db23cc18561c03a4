"""What a set of kernels offers. Activations are [tokens, width], in the set's `dtype` and on its `device`.

Whatever builds a layer takes its weights on any device. A call's tensors are already on the set's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from batchgen.engine.batch import Batch

Activation = Literal["silu", "gelu_tanh", "sigmoid"]
Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class HeadNorm:
    """RMS norm of each query head and each key head, before the rotation. Weights are float32 [dim]."""

    query: Tensor
    key: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class Heads:
    """One layer's attention. Layers of one model may differ in any of this."""

    query: int
    key_value: int
    dim: int
    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    norm: HeadNorm | None = None
    sinks: Tensor | None = None  # float32 [query]: one more score in each softmax, unscaled and with no value

    def cache_bytes_per_token(self, operands: torch.dtype) -> int:
        return 2 * self.key_value * head_bytes(self.dim, operands)


def head_bytes(dim: int, operands: torch.dtype) -> int:
    """Of one key or value. Integers come with a float32 scale."""
    return dim * operands.itemsize + (0 if operands.is_floating_point else 4)


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """One recurrent layer. A key head serves several consecutive value heads. Tensors are float32."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor  # [taps, channels], over the queries, keys and values; the last tap is the newest
    decay_rate: Tensor  # [value_heads]
    decay_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    epsilon: float

    @property
    def state_bytes(self) -> int:
        past = (len(self.convolution) - 1) * (2 * self.key_dim + self.value_dim)
        return 4 * self.value_heads * (self.key_dim * self.value_dim + past)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class OutputHead(Protocol):
    def __call__(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        """Float32 logits for the listed tokens or for all, in the same arithmetic either way."""


class PagedAttention(Protocol):
    """One layer's attention, together with its pages."""

    def __call__(self, qkv: Tensor, rotation: Tensor | None, batch: Batch, queries: Tensor) -> Tensor:
        """Normalise, rotate, store the keys and values, make the batch's copies, and then attend.

        `qkv` is [T, (query + 2 * key_value) * dim]. `rotation` is float32 [T, R]: R / 2 cosines, then
        R / 2 sines. It turns the pairs (i, i + R / 2) of each head and leaves the values from R on as
        they are. The result is [len(queries), query * dim], for the tokens that `queries` lists.
        """


class Recurrence(Protocol):
    """One recurrent layer, together with its slots, each of which holds the state after some prefix."""

    def __call__(self, x: Tensor, spans: Tensor) -> Tensor:
        """Take each of `Batch.spans`, in order, from its source slot's state to its target slot.

        A row of `x` is a token's queries, keys, values and output gates, then each value head's write
        strength and decay. The result is [T, value_heads * value_dim].
        """


class Kernels(Protocol):
    name: str  # for people to read
    kind: str  # "native", "reference" or "triton"
    quantized: bool
    dtype: torch.dtype
    operands: torch.dtype  # of the products. It differs from `dtype` only if it is int16
    cached: torch.dtype  # of the keys and values: `operands`, or int8
    device: torch.device

    def bytes_per_weight(self, stored: torch.dtype) -> int:
        """What `linear` keeps for each value of a matrix that the checkpoint has as `stored`."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear: ...

    def gated_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Linear:
        """`linear`, and then `gate`."""

    def output_head(self, weight: Tensor) -> OutputHead: ...

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention: ...

    def recurrence(self, rule: DeltaRule, num_slots: int) -> Recurrence: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `x` to `residual` in place, and return the normalised sum. Both it and `weight` are float32."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """`weight` is float32."""

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of the left half of `x`, times the right half."""


def precision_to_expect(kernels: Kernels) -> torch.dtype:
    """For checks. In int8 a value on the edge between two levels may round either way, much as in bf16."""
    return torch.bfloat16 if kernels.quantized else kernels.operands
