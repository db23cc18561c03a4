"""Reads tensors from safetensors files, one at a time."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.errors import JobError


class Weights:
    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (OSError, SafetensorError) as error:
                raise JobError(f"cannot read the weights in {file}: {error}. Download it again.") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, *shape: int) -> Tensor:
        """The native kernels trust shapes, so each is checked here against the config."""
        if name not in self._files:
            raise JobError(f"the model's weights have no tensor `{name}`.")
        # Mapped anew for each tensor, so that the file's pages leave memory once it has been packed.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise JobError(f"`{name}` has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        return tensor
