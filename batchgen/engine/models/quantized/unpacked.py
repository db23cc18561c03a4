"""Shows a quantized safetensors checkpoint as the plain one that it stands for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.kernels.packed import Packed, plain
from batchgen.engine.models.quantized.formats import FORMATS, Format
from batchgen.engine.models.quantized.settings import Quantization
from batchgen.engine.models.tensors import PLAIN_DTYPES, Tensors
from batchgen.errors import JobError

# These say how to round activations and the cache, which batchgen leaves unrounded.
_FOR_ACTIVATIONS = re.compile(r"\.(input|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point)$")
_OF_QUANTIZED = (".qweight", ".qzeros", ".weight_packed", ".weight_scale", "_scale_inv")


@dataclass(frozen=True)
class _Matrix:
    format: Format
    parts: dict[str, str]  # each one's tensor


class UnpackedTensors:
    def __init__(self, stored: Tensors, settings: Quantization) -> None:
        self._stored, self._settings = stored, settings
        self._matrices = dict(_find_matrices(stored, FORMATS[settings.method]))
        parts = {name for matrix in self._matrices.values() for name in matrix.parts.values()}
        others = [name for name in stored if name not in parts and not _FOR_ACTIVATIONS.search(name)]
        refuse_packed(stored, others)
        # The stored tensor behind each name.
        self._names = {name: name for name in others} | {
            name: matrix.parts[matrix.format.values] for name, matrix in self._matrices.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def dtype(self, name: str) -> str:
        return "F32" if name in self._matrices else self._stored.dtype(name)

    def full_name(self, name: str) -> str:
        stored = self._names[name]
        return self._stored.full_name(stored).removesuffix(stored) + name

    def unread(self) -> list[str]:
        unread = set(self._stored.unread())
        return [name for name, stored in self._names.items() if stored in unread]

    def read(self, name: str) -> Tensor:
        return plain(self._read(name, keep_packed=False))

    read_rows = read

    def read_packed(self, name: str) -> Tensor | Packed:
        return self._read(name, keep_packed=self._settings.may_stay_packed)

    def _read(self, name: str, *, keep_packed: bool) -> Tensor | Packed:
        if (matrix := self._matrices.get(name)) is None:
            return self._stored.read(name)
        parts = {part: self._stored.read(stored) for part, stored in matrix.parts.items()}
        try:
            found = matrix.format.read(parts, self._settings)
            if parts[matrix.format.values].dim() == 3:
                return torch.stack([each.unpacked() for each in found])
            return (keep_packed and found[0].packed()) or found[0].unpacked()
        except KeyError as error:
            raise _incomplete(name, error.args[0]) from error
        except (ValueError, IndexError, RuntimeError, TypeError) as error:
            raise JobError(f"cannot unpack `{name}` as {self._settings.method}: {error}.") from error


def refuse_packed(stored: Tensors, names: list[str]) -> None:
    """transformers would take such values for plain ones, and pass over their scales."""
    for name in names:
        dtype = stored.dtype(name)
        narrow = dtype not in PLAIN_DTYPES and (dtype.startswith("F") or name.endswith(".weight"))
        if narrow or name.endswith(_OF_QUANTIZED):
            raise JobError(
                f"`{name}` ({dtype}) is part of a quantized matrix, in a way that the `quantization_config` "
                "of config.json does not describe. Copy all of the model's files, or name another release."
            )


def _find_matrices(stored: Tensors, formats: tuple[Format, ...]) -> Iterator[tuple[str, _Matrix]]:
    for name in stored:
        module, _, leaf = name.rpartition(".")
        # A stack of experts has a name of its own in the place of `weight`.
        own = leaf if leaf.endswith("_proj") else "weight"
        for format in formats:
            if leaf == format.values.replace("weight", own) and stored.dtype(name) in format.dtypes:
                wanted = (format.values, *format.scales, *format.others)
                names = {part: f"{module}.{part.replace('weight', own)}" for part in wanted}
                parts = {part: tensor for part, tensor in names.items() if tensor in stored}
                if not parts.keys() & format.scales:
                    raise _incomplete(name, format.scales[0])
                yield f"{module}.{own}", _Matrix(format, parts)


def _incomplete(name: str, part: str) -> JobError:
    return JobError(f"`{name}` is quantized, and its `{part}` is missing. Copy all of the model's files.")
