"""The fused C++ kernels in csrc/."""

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.interface import Heads, Linear, OutputHead, PagedAttention
from batchgen.engine.kernels.library import Library, address, arguments
from batchgen.engine.kernels.matrices import Matrices
from batchgen.engine.pages import PAGE_SIZE

WIDEST_VECTOR = 16  # floats; the cache pads a head to a multiple of this


_AddRmsNorm = arguments("x residual weight out", "rows width", "epsilon")
_SiluMul = arguments("x out", "rows width")
_Attention = arguments(
    "qkv out keys values rotation positions owners page_tables copies queries",
    "tokens num_queries num_copies table_width pages heads kv_heads dim padded_dim",
    "scale",
)


class NativeKernels:
    def __init__(self, build: str, dtype: torch.dtype) -> None:
        self.name = f"cpu-{build}"
        self.dtype = dtype
        self.library = Library(build)
        self._matrices = Matrices(self.library, dtype)
        self._add_rms_norm = self.library.function("add_rms_norm", dtype)
        self._silu_mul = self.library.function("silu_mul", dtype)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._matrices.linear(weight, bias)

    def output_head(self, weight: Tensor) -> OutputHead:
        return self._matrices.output_head(weight)

    def attention(self, heads: Heads, num_pages: int) -> PagedAttention:
        return NativeAttention(self, heads, num_pages)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = torch.empty_like(x)
        pointers = address(x, self.dtype), address(residual, torch.float32), address(weight, torch.float32)
        self._add_rms_norm(_AddRmsNorm(*pointers, out.data_ptr(), *x.shape, epsilon))
        return out

    def silu_mul(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[1] // 2)
        self._silu_mul(_SiluMul(address(x, self.dtype), out.data_ptr(), *out.shape))
        return out


class NativeAttention:
    def __init__(self, kernels: NativeKernels, heads: Heads, num_pages: int) -> None:
        padded_dim = heads.dim + -heads.dim % WIDEST_VECTOR
        self.heads = heads
        # Left uninitialised, so that a page takes memory only once it is used.
        self.keys = torch.empty(heads.key_value, num_pages, PAGE_SIZE * padded_dim, dtype=kernels.dtype)
        self.values = torch.empty_like(self.keys)
        self._shape = (num_pages, heads.query, heads.key_value, heads.dim, padded_dim, heads.scale)
        self._attend = kernels.library.function("attention", kernels.dtype)

    def __call__(self, qkv: Tensor, rotation: Tensor, batch: Batch, queries: Tensor) -> Tensor:
        out = qkv.new_empty(queries.shape[0], self.heads.query * self.heads.dim)
        indices = (batch.positions, batch.owners, batch.page_tables, batch.copies, queries)
        call = _Attention(
            *(address(tensor, self.keys.dtype) for tensor in (qkv, out, self.keys, self.values)),
            address(rotation, torch.float32),
            *(address(tensor, torch.int32) for tensor in indices),
            *(tensor.shape[0] for tensor in (qkv, queries, batch.copies)),
            batch.page_tables.shape[1],
            *self._shape,
        )
        self._attend(call)
        return out
