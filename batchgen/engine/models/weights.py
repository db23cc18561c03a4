"""Reads tensors from safetensors files, one at a time."""

import re
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.errors import JobError

_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model|transformer)\.)+")


def short_name(name: str) -> str:
    """A tensor's name within the text model. What wraps it differs by checkpoint, and by who saved it."""
    return _WRAPPERS.sub("", name)


class Weights:
    """Tensors by their short names."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self._read: set[str] = set()
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._places |= {short_name(name): (file, name) for name in tensors.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise JobError(f"cannot read the weights in {file}: {error}. Download it again.") from error

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def unread(self) -> list[str]:
        return [name for name in self._places if name not in self._read]

    def get(self, name: str, *shape: int) -> Tensor:
        """The native kernels trust shapes, so each is checked here against the config."""
        if name not in self._places:
            raise JobError(f"the model's weights have no tensor `{name}`.")
        file, stored_name = self._places[name]
        self._read.add(name)
        # Mapped anew for each tensor, so that the file's pages leave memory once it has been packed.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(stored_name)
        if tensor.shape != shape:
            raise JobError(f"`{name}` has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        return tensor
