"""Reads a GGUF file's tensors, with the names and the layout that transformers gives them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.kernels.packed import Packed
from batchgen.engine.models.quantized.gguf_blocks import packed_blocks
from batchgen.engine.models.quantized.settings import GGUF_PACKED, Quantization
from batchgen.errors import JobError

_PLAIN = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ROWS = 128  # to unpack at a time, since the library holds its result twice


@dataclass(frozen=True, eq=False)
class _Rows:
    """A tensor as the file has it, whose rows are unpacked when they are asked for."""

    data: NDArray[np.uint8]  # [rows, bytes]
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        data = self.data[rows if isinstance(rows, slice) else rows.numpy()]
        if self.kind.name in _PLAIN:
            return torch.from_numpy(data).view(_PLAIN[self.kind.name])
        unpacked = np.empty((len(data), self.shape[-1]), np.float32)
        for start in range(0, len(data), _ROWS):
            unpacked[start : start + _ROWS] = gguf.dequantize(data[start : start + _ROWS], self.kind)
        return torch.from_numpy(unpacked)


class GgufTensors:
    def __init__(self, file: Path, settings: Quantization) -> None:
        self._file, self._header, self._may_stay_packed = file, settings.header, settings.may_stay_packed
        self._places: Mapping[str, Any] = settings.header["tensors"]
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def dtype(self, name: str) -> str:
        kind: str = self._places[name]["type"]
        return kind if kind in _PLAIN else "F32"

    def full_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.{name}"

    def unread(self) -> list[str]:
        return [name for name in self._places if name not in self._read]

    def read(self, name: str) -> Tensor:
        rows = self.read_rows(name)
        tensor = self._in_halves(name, rows[:].reshape(rows.shape))
        return tensor - self._header["norm_offset"] if name.endswith("norm.weight") else tensor

    def read_packed(self, name: str) -> Tensor | Packed:
        if not self._may_stay_packed or self._places[name]["type"] not in GGUF_PACKED:
            return self.read(name)
        rows = self.read_rows(name)
        packed = packed_blocks(rows.data, rows.kind)
        if not (packed.scales + packed.lows).isfinite().all():
            raise JobError(f"the scales of `{name}` in {self._file} are not all finite. Download it again.")
        return packed.with_rows(partial(self._in_halves, name))

    def read_rows(self, name: str) -> _Rows:
        place = self._places[name]
        self._read.add(name)
        data = np.fromfile(self._file, np.uint8, place["bytes"], offset=place["offset"])
        if len(data) < place["bytes"]:
            raise JobError(f"{self._file} ends before `{name}`. Download it again.")
        shape = tuple(place["shape"])
        return _Rows(data.reshape(math.prod(shape[:-1]), -1), gguf.GGMLQuantizationType[place["type"]], shape)

    def _in_halves(self, name: str, tensor: Tensor) -> Tensor:
        """Moves the rows that rotate together half a head apart."""
        if (head_dim := self._header["paired_head_dim"]) and (".q_proj." in name or ".k_proj." in name):
            tensor = tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor
