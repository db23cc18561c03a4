"""The kernels in plain torch: the oracle for tests, and the fallback where nothing else runs."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.interface import Heads, Linear, OutputHead, PagedAttention
from batchgen.engine.pages import PAGE_SIZE, pages_for


class ReferenceKernels:
    name = "reference"

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        weight = weight.to(self.dtype)
        bias = None if bias is None else bias.to(self.dtype)
        return lambda x: functional.linear(x, weight, bias)

    def output_head(self, weight: Tensor) -> OutputHead:
        return partial(_logits, weight.to(self.dtype))

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention:
        return ReferenceAttention(heads, num_pages, self.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        residual += x
        return functional.rms_norm(residual, weight.shape, weight, epsilon).to(self.dtype)

    def silu_mul(self, x: Tensor) -> Tensor:
        gate, value = x.float().chunk(2, dim=-1)
        return (functional.silu(gate) * value).to(self.dtype)


def _logits(weight: Tensor, hidden: Tensor, tokens: Tensor | None) -> Tensor:
    return functional.linear(hidden, weight if tokens is None else weight[tokens]).float()


class ReferenceAttention:
    def __init__(self, heads: Heads, num_pages: int, dtype: torch.dtype) -> None:
        self.heads = heads
        self.keys = torch.empty(num_pages, PAGE_SIZE, heads.key_value, heads.dim, dtype=dtype)
        self.values = torch.empty_like(self.keys)

    def __call__(self, qkv: Tensor, rotation: Tensor, batch: Batch, queries: Tensor) -> Tensor:
        heads = self.heads
        q, k, v = qkv.unflatten(1, (-1, heads.dim)).split([heads.query, heads.key_value, heads.key_value], 1)
        pages = batch.page_tables[batch.owners, batch.positions // PAGE_SIZE]
        slots = batch.positions % PAGE_SIZE
        self.keys[pages, slots] = _rotate(k, rotation)
        self.values[pages, slots] = v
        for source, target, count in batch.copies.tolist():
            self.keys[target, :count] = self.keys[source, :count]
            self.values[target, :count] = self.values[source, :count]

        owners, counts = batch.owners[queries].unique_consecutive(return_counts=True)
        if not len(owners):
            return qkv.new_empty(0, heads.query * heads.dim)
        rotated = _rotate(q, rotation)[queries].split(counts.tolist())
        positions = batch.positions[queries].split(counts.tolist())
        sequences = zip(rotated, positions, batch.page_tables[owners], strict=True)
        return torch.cat([self._attend(*sequence) for sequence in sequences])

    def _attend(self, q: Tensor, positions: Tensor, page_table: Tensor) -> Tensor:
        length = int(positions[-1]) + 1
        pages = page_table[: pages_for(length)]
        k, v = (cache[pages].flatten(0, 1)[:length] for cache in (self.keys, self.values))
        attended = functional.scaled_dot_product_attention(
            q.transpose(0, 1)[None],  # [1, heads, tokens, dim]
            k.transpose(0, 1)[None],
            v.transpose(0, 1)[None],
            attn_mask=torch.arange(length) <= positions[:, None],
            scale=self.heads.scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1).flatten(1)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cosine, sine = rotation[:, None].chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1).to(x.dtype)
