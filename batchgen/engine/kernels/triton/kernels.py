"""The Triton kernels behind the common interface. Dense products stay with torch, and so with cuBLAS."""

from functools import partial
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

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
from batchgen.engine.kernels.mixture import Gate, Mixture, Stack
from batchgen.engine.kernels.packed import Packed
from batchgen.engine.kernels.reference import ReferenceAttention, ReferenceKernels
from batchgen.engine.kernels.selfcheck import ExpertShape, Sizes
from batchgen.engine.kernels.triton import cache, flash, rowwise
from batchgen.engine.kernels.triton.experts import GroupedExperts
from batchgen.engine.kernels.triton.int4 import Int4Linear
from batchgen.engine.kernels.triton.launch import launch, power_of_two
from batchgen.engine.kernels.triton.plan import TILE_TOKENS, AttentionPlan, plan_attention
from batchgen.engine.kernels.triton.recurrence import TritonRecurrence
from batchgen.engine.kernels.triton.staging import PlannedBatch, batch_arrays, planned_batch, upload
from batchgen.engine.kernels.triton.waves import in_waves
from batchgen.engine.pages import PAGE_SIZE

# For each padded head size: rows, keys and stages. Each fits the 99 KB of shared memory of sm_86 and sm_89.
_BLOCKS = {64: (64, 64, 3), 128: (64, 64, 2), 256: (32, 32, 2), 512: (16, 16, 2)}
_COPY_BLOCK = 256
_MERGE_BLOCK = 2048
_INTERPRETER_TILES = 8


class TritonKernels(ReferenceKernels):
    name = kind = "triton"

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        super().__init__(dtype, device)
        self.layers: dict[tuple[Any, ...], Heads] = {}  # one of each kind of attention that it has built
        self.rules: dict[tuple[int, ...], DeltaRule] = {}  # the same for recurrent layers
        self.mixtures: set[ExpertShape] = set()
        self.packed: set[tuple[int, int]] = set()  # the inputs and the group of its 4-bit matrices
        self.sizes = Sizes()  # as it was last called with
        self.wanted_tiles = _INTERPRETER_TILES
        if self.device.type == "cuda":  # with 4 key heads or more, two programs for each multiprocessor
            self.wanted_tiles = max(
                1, torch.cuda.get_device_properties(self.device).multi_processor_count // 2
            )
        self._last: tuple[Batch, PlannedBatch] | None = None

    def packed_linear(self, weight: Packed, bias: Tensor | None, activation: Activation | None) -> Linear:
        self.packed.add((weight.shape[1], weight.group))
        linear = Int4Linear(weight, bias, self.device)
        return linear if activation is None else lambda x: self.gate(linear(x), activation)

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention:
        shape = (heads.query, heads.key_value, heads.dim, heads.window, heads.softcap)
        self.layers[*shape, heads.norm is None, heads.sinks is None] = heads
        return TritonAttention(self, heads, num_pages)

    def recurrence(self, rule: DeltaRule, num_slots: int) -> Recurrence:
        self.rules[rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim, len(rule.convolution)] = (
            rule
        )
        return TritonRecurrence(rule, num_slots, self.device)

    def mixture(self, up: Stack, gate: Gate, down: Stack) -> Mixture:
        _, hidden, inner = down.weights.shape
        self.mixtures.add(ExpertShape(hidden, inner, up.biases is not None))
        return GroupedExperts(up, gate, down, self.dtype, self.device)

    def output_head(self, weight: Tensor) -> OutputHead:
        if self.device.type != "cuda":
            return super().output_head(weight)
        return partial(_wide_logits, weight.to(self.device, self.dtype))

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        self.sizes.norm = x.shape[-1]
        return rowwise.add_rms_norm(x, residual, weight, epsilon)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.add_rms_norm(x, None, weight, epsilon)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        self.sizes.gate = x.shape[1] // 2
        return rowwise.gate(x, activation)

    def plan(self, batch: Batch) -> AttentionPlan:
        return plan_attention(batch, self.wanted_tiles)

    def arrays(self, batch: Batch, plan: AttentionPlan) -> dict[str, NDArray[Any]]:
        """What these kernels need of a step on the device. `batch` is on the host."""
        arrays = batch_arrays(batch, plan)
        return arrays | {"spans": in_waves(arrays["spans"])} if len(batch.spans) else arrays

    def planned(self, batch: Batch) -> PlannedBatch:
        """A batch that is on the device and has no plan is read back here, once a step."""
        if isinstance(batch, PlannedBatch):
            return batch
        last = self._last
        if last is None or last[0] is not batch:
            on_host = batch.to(torch.device("cpu"))
            plan = self.plan(on_host)
            tensors = upload(self.arrays(on_host, plan), self.device)
            last = self._last = batch, planned_batch(on_host, tensors, plan.num_parts)
        return last[1]


def _wide_logits(weight: Tensor, hidden: Tensor, tokens: Tensor | None) -> Tensor:
    """cuBLAS sums in float32, and is here asked not to round the sums. torch offers that on CUDA alone."""
    return torch.mm(hidden, (weight if tokens is None else weight[tokens]).T, out_dtype=torch.float32)


class TritonAttention(ReferenceAttention):
    """It has the reference's pages, and reads and writes them in four launches."""

    def __init__(self, kernels: TritonKernels, heads: Heads, num_pages: int) -> None:
        super().__init__(heads, num_pages, kernels.dtype, kernels.device)
        self._kernels = kernels
        self._block_dim = max(16, power_of_two(heads.dim))
        self._shape = {"QUERY_HEADS": heads.query, "DIM": heads.dim, "BLOCK_DIM": self._block_dim}

    def __call__(self, qkv: Tensor, rotation: Tensor | None, batch: Batch, queries: Tensor) -> Tensor:
        planned = self._kernels.planned(batch).for_layer(self.heads.window)
        self._kernels.sizes.rotary[self.heads] = 0 if rotation is None else rotation.shape[1]
        rotated = self._store(qkv.contiguous(), None if rotation is None else rotation.contiguous(), planned)
        out = qkv.new_empty(len(queries), self.heads.query * self.heads.dim)
        if len(queries):
            self._merge(*self._attend_to_tiles(rotated, planned), planned, queries, out)
        return out

    def _store(self, qkv: Tensor, rotation: Tensor | None, batch: PlannedBatch) -> Tensor:
        """Returns the queries, normalised and rotated."""
        heads, width = self.heads, self.heads.key_value * self.heads.dim
        rotated = qkv.new_empty(len(qkv), heads.query * heads.dim)
        group = power_of_two(heads.query // heads.key_value)
        launch(
            *(cache.rotate_and_store, (len(qkv), heads.key_value), qkv, rotation, batch.slots, *self._norms),
            *(rotated, self.keys, self.values, heads.norm.epsilon if heads.norm else 0.0),
            **self._shape,
            KEY_HEADS=heads.key_value,
            ROTARY=0 if rotation is None else rotation.shape[1],
            BLOCK_GROUP=group,
            num_warps=min(max(group * self._block_dim // 256, 1), 8),
        )
        launch(
            *(cache.copy_pages, (len(batch.slot_copies), triton.cdiv(width, _COPY_BLOCK))),
            *(self.keys, self.values, batch.slot_copies),
            WIDTH=width,
            PAGE=PAGE_SIZE,
            BLOCK=_COPY_BLOCK,
        )
        return rotated

    def _attend_to_tiles(self, rotated: Tensor, batch: PlannedBatch) -> tuple[Tensor, Tensor]:
        heads = self.heads
        values = rotated.new_empty(batch.num_parts, heads.query, heads.dim, dtype=torch.float32)
        logs = values.new_empty(batch.num_parts, heads.query)
        rows, keys, stages = _BLOCKS[min(max(self._block_dim, min(_BLOCKS)), max(_BLOCKS))]
        launch(
            *(flash.attend, (len(batch.tiles), heads.key_value), rotated, self.keys, self.values),
            *(batch.positions, batch.page_tables, batch.tiles, batch.parts, values, logs, float(heads.scale)),
            **self._shape,
            WINDOW=heads.window,
            SOFTCAP=heads.softcap,
            KEY_HEADS=heads.key_value,
            PAGE=PAGE_SIZE,
            BLOCK_ROWS=min(rows, power_of_two(TILE_TOKENS * heads.query // heads.key_value)),
            BLOCK_KEYS=keys,
            num_stages=stages,
        )
        return values, logs

    def _merge(self, values: Tensor, logs: Tensor, batch: PlannedBatch, wanted: Tensor, out: Tensor) -> None:
        block = min(power_of_two(self.heads.query), max(1, _MERGE_BLOCK // self._block_dim))
        grid = (len(wanted), triton.cdiv(self.heads.query, block))
        arguments = (values, logs, batch.parts, wanted.contiguous(), self._sinks, out)
        launch(flash.merge, grid, *arguments, **self._shape, BLOCK_HEADS=block)
