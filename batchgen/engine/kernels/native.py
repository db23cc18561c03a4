"""The fused C++ kernels in csrc/."""

from typing import Any

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.int4 import Int4Matrix
from batchgen.engine.kernels.interface import (
    Activation,
    DeltaRule,
    Heads,
    Linear,
    OutputHead,
    PagedAttention,
    Recurrence,
    head_bytes,
)
from batchgen.engine.kernels.library import Library, address, arguments
from batchgen.engine.kernels.matrices import ACTIVATIONS, Matrix, float_matrix, int16_matrix
from batchgen.engine.kernels.onednn import OneDnnLinear, has_amx
from batchgen.engine.kernels.packed import Packed
from batchgen.engine.pages import PAGE_SIZE

WIDEST_VECTOR = 16  # floats; the cache pads a head to a multiple of this


AddRmsNorm = arguments("x residual weight out", "rows width", "epsilon")
_Gate = arguments("x out", "rows width activation")
Attend = arguments(
    "qkv out keys values rotation positions owners page_tables copies queries query_norm key_norm sinks",
    "tokens num_queries num_copies table_width rotary_dim pages heads kv_heads dim padded_dim window",
    "scale softcap epsilon",
)
_Recurrence = arguments(
    "x out states spans convolution decay_rate decay_bias norm",
    "num_spans key_heads value_heads key_dim value_dim padded_value_dim taps",
    "epsilon",
)
_NO_WINDOW = 2**31 - 1


class NativeKernels:
    kind = "native"
    quantized = False
    device = torch.device("cpu")

    def __init__(self, build: str, operands: torch.dtype, *, allow_amx: bool = False) -> None:
        self._use_amx = allow_amx and build == "avx512_bf16" and operands == torch.bfloat16 and has_amx()
        self.name = "cpu-amx" if self._use_amx else f"cpu-{build}"
        self.operands = self.cached = operands
        self.dtype = dtype = torch.float32 if operands == torch.int16 else operands
        self.library = Library(build)
        self._add_rms_norm = self.library.function("add_rms_norm", dtype)
        self._gate = self.library.function("gate", dtype)

    def bytes_per_weight(self, stored: torch.dtype) -> int:
        return min(self.operands.itemsize, 2 if stored == torch.bfloat16 else 4)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self._use_amx:
            return OneDnnLinear(weight, bias)
        return self._matrix(weight, bias, self.dtype)

    def gated_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Linear:
        if self._use_amx:
            both = OneDnnLinear(weight, bias)
            return lambda x: self.gate(both(x), activation)
        return self._matrix(weight, bias, self.dtype, activation)

    def packed_linear(self, weight: Packed, bias: Tensor | None, activation: Activation | None) -> Linear:
        return Int4Matrix(self.library, weight, bias, self.dtype, activation)

    def output_head(self, weight: Tensor) -> OutputHead:
        whole = self._matrix(weight, None, torch.float32)
        return lambda hidden, tokens: (whole if tokens is None else whole.restricted(tokens))(hidden)

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention:
        return NativeAttention(self, heads, num_pages)

    def recurrence(self, rule: DeltaRule, num_slots: int) -> Recurrence:
        return NativeRecurrence(self, rule, num_slots)

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        out, total = torch.empty_like(x), None if residual is None else address(residual, torch.float32)
        pointers = address(x, self.dtype), total, address(weight, torch.float32)
        self._add_rms_norm(AddRmsNorm(*pointers, out.data_ptr(), *x.shape, epsilon))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self.add_rms_norm(x, None, weight, epsilon)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[1] // 2)
        self._gate(_Gate(address(x, self.dtype), out.data_ptr(), *out.shape, ACTIVATIONS.index(activation)))
        return out

    def _matrix(
        self, weight: Tensor, bias: Tensor | None, result: torch.dtype, activation: Activation | None = None
    ) -> Matrix:
        on_zen = self.library.build == "avx512_zen" and self.operands == torch.bfloat16
        make = int16_matrix if on_zen or self.operands == torch.int16 else float_matrix
        return make(self.library, weight, bias, (self.dtype, result), activation)


class NativeAttention:
    def __init__(self, kernels: NativeKernels, heads: Heads, num_pages: int) -> None:
        padded_dim = heads.dim + -heads.dim % WIDEST_VECTOR
        size = PAGE_SIZE * head_bytes(padded_dim, kernels.cached) // kernels.dtype.itemsize
        self.heads = heads
        # Left uninitialised, so that a page takes memory only once it is used.
        self.keys = torch.empty(heads.key_value, num_pages, size, dtype=kernels.dtype)
        self.values = torch.empty_like(self.keys)
        norms = (heads.norm.query, heads.norm.key) if heads.norm else (None, None)
        named = zip(("query_norm", "key_norm", "sinks"), (*norms, heads.sinks), strict=True)
        self._constants = Attend(
            **{name: address(x, torch.float32) for name, x in named if x is not None},
            keys=self.keys.data_ptr(),
            values=self.values.data_ptr(),
            pages=num_pages,
            heads=heads.query,
            kv_heads=heads.key_value,
            dim=heads.dim,
            padded_dim=padded_dim,
            window=heads.window or _NO_WINDOW,
            scale=heads.scale,
            softcap=heads.softcap or 0.0,
            epsilon=heads.norm.epsilon if heads.norm else 0.0,
        )
        dtypes = (torch.int8, kernels.dtype) if kernels.cached == torch.int8 else (kernels.cached,)
        self._library, self._dtypes = kernels.library, dtypes
        self._attend = self._library.function("attention", *dtypes)

    @property
    def kernel(self) -> int:
        return self._library.pointer("attention", *self._dtypes)

    def __call__(self, qkv: Tensor, rotation: Tensor | None, batch: Batch, queries: Tensor) -> Tensor:
        batch = batch.for_layer(self.heads.window)
        out = qkv.new_empty(queries.shape[0], self.heads.query * self.heads.dim)
        call = self.arguments()
        call.qkv, call.out = address(qkv, self.keys.dtype), out.data_ptr()
        if rotation is not None:
            call.rotation, call.rotary_dim = address(rotation, torch.float32), rotation.shape[1]
        indices = (batch.positions, batch.owners, batch.page_tables, batch.copies, queries)
        call.positions, call.owners, call.page_tables, call.copies, call.queries = (
            address(tensor, torch.int32) for tensor in indices
        )
        call.tokens, call.num_queries, call.num_copies = len(qkv), len(queries), len(batch.copies)
        call.table_width = batch.page_tables.shape[1]
        self._attend(call)
        return out

    def arguments(self) -> Any:
        """Those that are the same in every step."""
        return Attend.from_buffer_copy(self._constants)


class NativeRecurrence:
    def __init__(self, kernels: NativeKernels, rule: DeltaRule, num_slots: int) -> None:
        padded_dim, taps = rule.value_dim + -rule.value_dim % WIDEST_VECTOR, len(rule.convolution)
        size = rule.key_dim * padded_dim + (taps - 1) * (2 * rule.key_dim + rule.value_dim)
        self.rule = rule
        self.states = torch.empty(num_slots, rule.value_heads, size, dtype=torch.float32)
        self._dtype = kernels.dtype
        self._shape = (rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim, padded_dim, taps)
        self._run = kernels.library.function("recurrence", kernels.dtype)

    def __call__(self, x: Tensor, spans: Tensor) -> Tensor:
        rule = self.rule
        out = x.new_empty(x.shape[0], rule.value_heads * rule.value_dim)
        weights = (rule.convolution, rule.decay_rate, rule.decay_bias, rule.norm)
        call = _Recurrence(
            *(address(x, self._dtype), out.data_ptr(), self.states.data_ptr(), address(spans, torch.int32)),
            *(address(weight, torch.float32) for weight in weights),
            *(len(spans), *self._shape, rule.epsilon),
        )
        self._run(call)
        return out
