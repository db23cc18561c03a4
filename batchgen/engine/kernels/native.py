"""The fused C++ kernels in csrc/, called through ctypes, which lets other threads run meanwhile."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.builds import build_path
from batchgen.engine.kernels.interface import Heads, Linear, OutputHead, PagedAttention
from batchgen.engine.kernels.onednn import OneDnnLinear, has_onednn_bf16
from batchgen.engine.pages import PAGE_SIZE

WIDEST_VECTOR = 16  # floats; the cache pads a head to a multiple of this


def _arguments(pointers: str, sizes: str, floats: str = "") -> type[ctypes.Structure]:
    """The mirror of a struct in csrc/."""
    kinds = ((pointers, ctypes.c_void_p), (sizes, ctypes.c_int64), (floats, ctypes.c_float))
    fields = [(name, kind) for names, kind in kinds for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


_Linear = _arguments("x panels out", "rows depth columns")
_AddRmsNorm = _arguments("x residual weight out", "rows width", "epsilon")
_SiluMul = _arguments("x out", "rows width")
_Attention = _arguments(
    "qkv out keys values rotation positions owners page_tables copies queries",
    "tokens num_queries num_copies table_width pages heads kv_heads dim padded_dim",
    "scale",
)


def _address(tensor: Tensor, dtype: torch.dtype) -> int:
    assert tensor.dtype == dtype and tensor.is_contiguous()
    return tensor.data_ptr()


class NativeKernels:
    def __init__(self, build: str, dtype: torch.dtype) -> None:
        self.name = f"cpu-{build}"
        self.dtype = dtype
        self._library = ctypes.CDLL(build_path(build))
        self._use_onednn = build == "avx512_bf16" and dtype == torch.bfloat16 and has_onednn_bf16()
        self.tile_columns: int = self._library.tile_columns()
        self._add_rms_norm = self.function("add_rms_norm", dtype)
        self._silu_mul = self.function("silu_mul", dtype)

    def function(self, name: str, *dtypes: torch.dtype) -> Callable[[Any], None]:
        symbol = self._library["_".join([name, *(str(dtype).removeprefix("torch.") for dtype in dtypes)])]
        symbol.restype = None
        return lambda arguments: symbol(ctypes.byref(arguments), torch.get_num_threads())

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self._use_onednn:  # it also has AMX, where the processor does
            return OneDnnLinear(weight, bias)
        matrix = PackedMatrix(self, weight)
        if bias is None:
            return lambda x: matrix(x, None).to(self.dtype).contiguous()
        offset = bias.to(self.dtype).float()
        return lambda x: (matrix(x, None) + offset).to(self.dtype).contiguous()

    def output_head(self, weight: Tensor) -> OutputHead:
        return PackedMatrix(self, weight)

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention:
        return NativeAttention(self, heads, num_pages)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = torch.empty_like(x)
        pointers = _address(x, self.dtype), _address(residual, torch.float32), _address(weight, torch.float32)
        self._add_rms_norm(_AddRmsNorm(*pointers, out.data_ptr(), *x.shape, epsilon))
        return out

    def silu_mul(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[1] // 2)
        self._silu_mul(_SiluMul(_address(x, self.dtype), out.data_ptr(), *out.shape))
        return out


class PackedMatrix:
    """A weight matrix in the panels of csrc/linear.h. Its products are float32."""

    def __init__(self, kernels: NativeKernels, weight: Tensor) -> None:
        if weight.dtype != torch.bfloat16:
            weight = weight.to(kernels.dtype)
        self._dtype = kernels.dtype
        self._width = kernels.tile_columns
        self._columns, self._depth = weight.shape
        self._multiply = kernels.function("linear", kernels.dtype, weight.dtype)
        self._panels = self._pack(weight.contiguous().view(torch.int32))

    def __call__(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        panels, columns = self._panels, self._columns
        if tokens is not None:
            # A smaller matrix through the same kernel, so that each logit comes out bit for bit the same.
            panels, columns = self._pack(panels[tokens // self._width, :, tokens % self._width]), len(tokens)
        rows, depth = hidden.shape
        assert depth == self._depth
        out = torch.empty(rows, len(panels) * self._width, dtype=torch.float32)
        if rows:
            x = _address(hidden, self._dtype)
            self._multiply(_Linear(x, panels.data_ptr(), out.data_ptr(), rows, depth, columns))
        return out if out.shape[1] == columns else out[:, :columns]

    def _pack(self, words: Tensor) -> Tensor:
        """[columns, words] -> [panels, words, width]"""
        if missing := -len(words) % self._width:
            words = functional.pad(words, (0, 0, 0, missing))
        return words.reshape(-1, self._width, words.shape[1]).transpose(1, 2).contiguous()


class NativeAttention:
    def __init__(self, kernels: NativeKernels, heads: Heads, num_pages: int) -> None:
        padded_dim = heads.dim + -heads.dim % WIDEST_VECTOR
        self.heads = heads
        # Left uninitialised, so that a page takes memory only once it is used.
        self.keys = torch.empty(heads.key_value, num_pages, PAGE_SIZE * padded_dim, dtype=kernels.dtype)
        self.values = torch.empty_like(self.keys)
        self._shape = (num_pages, heads.query, heads.key_value, heads.dim, padded_dim, heads.scale)
        self._attend = kernels.function("attention", kernels.dtype)

    def __call__(self, qkv: Tensor, rotation: Tensor, batch: Batch, queries: Tensor) -> Tensor:
        out = qkv.new_empty(queries.shape[0], self.heads.query * self.heads.dim)
        indices = (batch.positions, batch.owners, batch.page_tables, batch.copies, queries)
        arguments = _Attention(
            *(_address(tensor, self.keys.dtype) for tensor in (qkv, out, self.keys, self.values)),
            _address(rotation, torch.float32),
            *(_address(tensor, torch.int32) for tensor in indices),
            *(tensor.shape[0] for tensor in (qkv, queries, batch.copies)),
            batch.page_tables.shape[1],
            *self._shape,
        )
        self._attend(arguments)
        return out
