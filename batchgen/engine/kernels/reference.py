"""The kernels in plain torch: the oracle for tests, and the fallback on any device that torch has.

Its attention and recurrence read the batch's layout on the host, so they cannot be captured in a CUDA graph.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.interface import (
    Activation,
    DeltaRule,
    Heads,
    Linear,
    OutputHead,
    PagedAttention,
    Recurrence,
)
from batchgen.engine.kernels.reference_recurrence import ReferenceRecurrence
from batchgen.engine.pages import PAGE_SIZE, pages_for

_WIDENED_ROWS = 4096  # of a 16-bit head, at a time
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class ReferenceKernels:
    name = kind = "reference"
    quantized = False

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = self.operands = self.cached = dtype
        self.device = torch.device(device)

    def bytes_per_weight(self, stored: torch.dtype) -> int:
        return self.dtype.itemsize

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        weight = weight.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return lambda x: functional.linear(x, weight, bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Linear:
        both = self.linear(weight, bias)
        return lambda x: self.gate(both(x), activation)

    def output_head(self, weight: Tensor) -> OutputHead:
        return partial(_logits, weight.to(self.device, self.dtype))

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention:
        return ReferenceAttention(heads, num_pages, self.dtype, self.device)

    def recurrence(self, rule: DeltaRule, num_slots: int) -> Recurrence:
        return ReferenceRecurrence(rule, num_slots, self.device)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        residual += x
        return functional.rms_norm(residual, weight.shape, weight, epsilon).to(self.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, epsilon).to(self.dtype)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        gate, value = x.float().chunk(2, dim=-1)
        return (_ACTIVATIONS[activation](gate) * value).to(self.dtype)


def _logits(weight: Tensor, hidden: Tensor, tokens: Tensor | None) -> Tensor:
    """A product in 16 bits would round them, and make ties of close choices."""
    weight, hidden = weight if tokens is None else weight[tokens], hidden.float()
    if weight.dtype == torch.float32:
        return functional.linear(hidden, weight)
    return torch.cat([functional.linear(hidden, part.float()) for part in weight.split(_WIDENED_ROWS)], dim=1)


class ReferenceAttention:
    def __init__(self, heads: Heads, num_pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.heads = heads
        self.keys = torch.empty(num_pages, PAGE_SIZE, heads.key_value, heads.dim, dtype=dtype, device=device)
        self.values = torch.empty_like(self.keys)
        self._norms = (heads.norm.query.to(device), heads.norm.key.to(device)) if heads.norm else (None, None)
        self._sinks = None if heads.sinks is None else heads.sinks.to(device)

    def __call__(self, qkv: Tensor, rotation: Tensor | None, batch: Batch, queries: Tensor) -> Tensor:
        heads, batch = self.heads, batch.for_layer(self.heads.window)
        q, k, v = qkv.unflatten(1, (-1, heads.dim)).split([heads.query, heads.key_value, heads.key_value], 1)
        q, k = (self._prepare(x, norm, rotation) for x, norm in zip((q, k), self._norms, strict=True))
        pages = batch.page_tables[batch.owners, batch.positions // PAGE_SIZE]
        slots = batch.positions % PAGE_SIZE
        self.keys[pages, slots] = k
        self.values[pages, slots] = v
        for source, target, count in batch.copies.tolist():
            self.keys[target, :count] = self.keys[source, :count]
            self.values[target, :count] = self.values[source, :count]

        owners, counts = batch.owners[queries].cpu().unique_consecutive(return_counts=True)
        if not len(owners):
            return qkv.new_empty(0, heads.query * heads.dim)
        sizes, positions = counts.tolist(), batch.positions[queries]
        lengths = (positions.cpu()[counts.cumsum(0) - 1] + 1).tolist()
        tables = batch.page_tables[owners.to(qkv.device)]
        sequences = zip(q[queries].split(sizes), positions.split(sizes), tables, lengths, strict=True)
        return torch.cat([self._attend(*sequence) for sequence in sequences])

    def _prepare(self, x: Tensor, norm: Tensor | None, rotation: Tensor | None) -> Tensor:
        """[T, heads, dim], normalised and rotated."""
        wide = x.float()
        if self.heads.norm:
            wide = functional.rms_norm(wide, x.shape[-1:], norm, self.heads.norm.epsilon)
        if rotation is not None:
            cosine, sine = rotation[:, None].chunk(2, dim=-1)
            half = cosine.shape[-1]
            first, second, rest = wide.split([half, half, x.shape[-1] - 2 * half], dim=-1)
            wide = torch.cat([first * cosine - second * sine, second * cosine + first * sine, rest], dim=-1)
        return wide.to(x.dtype)

    def _attend(self, q: Tensor, positions: Tensor, page_table: Tensor, length: int) -> Tensor:
        heads, pages = self.heads, page_table[: pages_for(length)]
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1) for cache in (self.keys, self.values))
        q = q.transpose(0, 1)  # [heads, tokens, dim]
        distances = positions[:, None] - torch.arange(length, device=q.device)
        visible = (distances >= 0) & (distances < (heads.window or length))
        if heads.softcap is None and self._sinks is None:
            attended = functional.scaled_dot_product_attention(
                q[None], k[None], v[None], attn_mask=visible, scale=heads.scale, enable_gqa=True
            )
            return attended[0].transpose(0, 1).flatten(1)

        k, v = (x.float().repeat_interleave(heads.query // heads.key_value, dim=0) for x in (k, v))
        scores = q.float() @ k.transpose(1, 2) * heads.scale
        if heads.softcap is not None:
            scores = torch.tanh(scores / heads.softcap) * heads.softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        if self._sinks is not None:
            scores = torch.cat([scores, self._sinks[:, None, None].expand(-1, len(positions), 1)], dim=-1)
        return (scores.softmax(-1)[..., :length] @ v).to(q.dtype).transpose(0, 1).flatten(1)
