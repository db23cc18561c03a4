"""A model's weights, checked against its config, with its adapter merged in."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from batchgen.engine.models.adapter import Adapter
from batchgen.engine.models.tensors import Tensors
from batchgen.errors import JobError

PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")


class Weights:
    def __init__(self, files: Sequence[Path], adapter: Adapter | None = None) -> None:
        self.tensors = Tensors(files)
        self.adapter = adapter

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def all_bfloat16(self, apart_from: str) -> bool:
        dtypes = {self.tensors.dtype(name) for name in self.tensors if apart_from not in name}
        return not dtypes & {"F16", "F32", "F64"}

    def get(self, name: str, *shape: int, stored_as: str | None = None) -> Tensor:
        """The native kernels trust shapes, so each is checked here. A tied tensor is `stored_as` another."""
        stored = stored_as or name
        if stored not in self.tensors:
            raise JobError(f"the model's weights have no tensor `{stored}`.")
        if (dtype := self.tensors.dtype(stored)) not in PLAIN_DTYPES:
            raise JobError(f"`{stored}` is quantized to {dtype}. Use the model's unquantized release.")
        tensor = self.tensors.read(stored)
        if tensor.shape != shape:
            raise JobError(f"`{name}` has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        return self.adapter.apply(name, tensor) if self.adapter else tensor
