"""One compiled build of csrc/, called through ctypes, which lets other threads run meanwhile."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchgen.engine.kernels.builds import build_path
from batchgen.engine.kernels.interface import dtype_name


class Library:
    def __init__(self, build: str) -> None:
        self.build = build
        self._symbols = ctypes.CDLL(build_path(build))

    def constant(self, name: str) -> int:
        return int(self._symbols[name]())

    def function(self, name: str, *dtypes: torch.dtype) -> Callable[[Any], None]:
        symbol = self._symbol(name, dtypes)
        symbol.restype = None
        return lambda arguments: symbol(ctypes.byref(arguments), torch.get_num_threads())

    def pointer(self, name: str, *dtypes: torch.dtype) -> int:
        return ctypes.cast(self._symbol(name, dtypes), ctypes.c_void_p).value or 0

    def _symbol(self, name: str, dtypes: tuple[torch.dtype, ...]) -> Any:
        return self._symbols["_".join([name, *map(dtype_name, dtypes)])]


def arguments(pointers: str, sizes: str, floats: str = "") -> type[ctypes.Structure]:
    """The mirror of a struct in csrc/."""
    kinds = ((pointers, ctypes.c_void_p), (sizes, ctypes.c_int64), (floats, ctypes.c_float))
    fields = [(name, kind) for names, kind in kinds for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def address(tensor: Tensor, dtype: torch.dtype) -> int:
    assert tensor.dtype == dtype and tensor.is_contiguous()
    return tensor.data_ptr()
