"""Reads tensors from safetensors files, one at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.engine.kernels.packed import Packed
from batchgen.errors import JobError

PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")

_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model|text_model|transformer)\.)+")


def short_name(name: str) -> str:
    """A tensor's name within the text model. What wraps it differs by checkpoint, and by who saved it."""
    return _WRAPPERS.sub("", name)


class Rows(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


class TensorReader(Protocol):
    """Tensors by their short names, however they are stored."""

    def __contains__(self, name: str) -> bool: ...

    def __iter__(self) -> Iterator[str]: ...

    def dtype(self, name: str) -> str:
        """Of what `read` gives, in the words of safetensors, such as `BF16`."""

    def full_name(self, name: str) -> str:
        """As transformers would find it in a checkpoint."""

    def unread(self) -> list[str]: ...

    def read(self, name: str) -> Tensor: ...

    def read_packed(self, name: str) -> Tensor | Packed:
        """A matrix, which is left in 4 bits if it can be."""

    def read_rows(self, name: str) -> Rows:
        """A matrix of which only some rows are ever wanted, and which should take little memory."""


@dataclass(frozen=True)
class _Place:
    file: Path
    name: str
    dtype: str


class Tensors:
    """The tensors of some files, by their short names. It remembers which have been read."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._places: dict[str, _Place] = {}
        self._read: set[str] = set()
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for name in opened.offset_keys():
                        self._places[short_name(name)] = _Place(
                            file, name, opened.get_slice(name).get_dtype()
                        )
            except (OSError, SafetensorError) as error:
                raise JobError(f"cannot read the weights in {file}: {error}. Download it again.") from error

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def dtype(self, name: str) -> str:
        return self._places[name].dtype

    def full_name(self, name: str) -> str:
        return self._places[name].name

    def unread(self) -> list[str]:
        return [name for name in self._places if name not in self._read]

    def read(self, name: str) -> Tensor:
        place = self._places[name]
        self._read.add(name)
        # Mapped anew for each tensor, so that the file's pages leave memory once it has been packed.
        with safe_open(place.file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(place.name)
        return tensor

    read_packed = read_rows = read
