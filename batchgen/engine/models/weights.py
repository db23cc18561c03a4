"""A model's weights, checked against its config, with its adapter merged in."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from batchgen.engine.kernels.packed import Packed
from batchgen.engine.models.adapter import Adapter
from batchgen.engine.models.quantized.settings import Quantization
from batchgen.engine.models.quantized.unpacked import UnpackedTensors, refuse_packed
from batchgen.engine.models.tensors import PLAIN_DTYPES, Rows, TensorReader, Tensors
from batchgen.errors import JobError

_Read = TypeVar("_Read", bound=Tensor | Packed | Rows)


def open_tensors(files: Sequence[Path], quantization: Quantization | None) -> TensorReader:
    if quantization and quantization.method == "gguf":
        from batchgen.engine.models.quantized.gguf_tensors import GgufTensors

        return GgufTensors(files[0], quantization)
    stored = Tensors(files)
    if quantization and not quantization.by_transformers:
        return UnpackedTensors(stored, quantization)
    refuse_packed(stored, list(stored))
    return stored


class Weights:
    def __init__(self, tensors: TensorReader, adapter: Adapter | None = None) -> None:
        self.tensors = tensors
        self.adapter = adapter

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def all_bfloat16(self, apart_from: str) -> bool:
        dtypes = {self.tensors.dtype(name) for name in self.tensors if apart_from not in name}
        return not dtypes & {"F16", "F32", "F64"}

    def get(self, name: str, *shape: int, stored_as: str | None = None) -> Tensor:
        """A tied tensor is `stored_as` another."""
        tensor = self._checked(self.tensors.read, stored_as or name, shape)
        return self.adapter.apply(name, tensor) if self.adapter else tensor

    def packed(self, name: str, *shape: int) -> Tensor | Packed:
        """A matrix, still in 4 bits if it can be. An adapter is merged into plain values."""
        return (
            self.get(name, *shape) if self.adapter else self._checked(self.tensors.read_packed, name, shape)
        )

    def rows(self, name: str, *shape: int) -> Rows:
        return self.get(name, *shape) if self.adapter else self._checked(self.tensors.read_rows, name, shape)

    def _checked(self, read: Callable[[str], _Read], name: str, shape: tuple[int, ...]) -> _Read:
        """The native kernels trust shapes, so each is checked here."""
        if name not in self.tensors:
            raise JobError(f"the model's weights have no tensor `{name}`.")
        if (dtype := self.tensors.dtype(name)) not in PLAIN_DTYPES:
            raise JobError(f"`{name}` is quantized to {dtype}. Use the model's unquantized release.")
        tensor = read(name)
        if tensor.shape != shape:
            raise JobError(f"`{name}` has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        return tensor
