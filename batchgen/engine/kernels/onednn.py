"""bf16 matrix products through the oneDNN that ships inside torch, for processors with Intel's AMX."""

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN keeps a compiled primitive for each row count, so counts are rounded up to bound their memory.
# It also takes a different path for a single row, which would make an answer depend on its batch.
ROW_MULTIPLE = 16
TYPICAL_ROWS = 256


def has_onednn_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_amx() -> bool:
    return has_onednn_bf16() and bool(torch.cpu._is_amx_tile_supported())


class OneDnnLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(torch.bfloat16), TYPICAL_ROWS)
        self._bias = None if bias is None else bias.to(torch.bfloat16)
        self._columns = len(weight)
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if not rows:
            return x.new_empty(0, self._columns)
        if missing := -rows % ROW_MULTIPLE:
            x = functional.pad(x, (0, 0, 0, missing))
        out: Tensor = self._multiply(x, self._weight, self._bias, "none", [], "")
        return out[:rows] if missing else out
