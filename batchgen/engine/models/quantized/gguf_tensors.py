"""Reads a GGUF file's tensors, unpacked, with the names and the layout that transformers gives them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from batchgen.errors import JobError

_PLAIN = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class GgufTensors:
    def __init__(self, file: Path, header: Mapping[str, Any]) -> None:
        """`header` is what `gguf_config` wrote."""
        self._file, self._header = file, header
        self._places: Mapping[str, Any] = header["tensors"]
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
        place = self._places[name]
        self._read.add(name)
        data = np.fromfile(self._file, np.uint8, place["bytes"], offset=place["offset"])
        if len(data) < place["bytes"]:
            raise JobError(f"{self._file} ends before `{name}`. Download it again.")
        if place["type"] in _PLAIN:
            tensor = torch.from_numpy(data).view(_PLAIN[place["type"]])
        else:
            rows = data.reshape(*place["shape"][:-1], -1)
            tensor = torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[place["type"]]))
        tensor = tensor.reshape(place["shape"])
        if (head_dim := self._header["paired_head_dim"]) and (".q_proj." in name or ".k_proj." in name):
            tensor = tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor - self._header["norm_offset"] if name.endswith("norm.weight") else tensor
