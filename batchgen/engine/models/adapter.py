"""Merges a LoRA adapter, as PEFT saves it, into each tensor as that is loaded."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.engine.models.config import AdapterSource
from batchgen.engine.models.tensors import Tensors
from batchgen.errors import JobError

_WRONG_BASE = "Check that `model.name` is the model that the adapter was trained on."


class Adapter:
    def __init__(self, source: AdapterSource) -> None:
        self._settings = source.settings
        self._tensors = Tensors(source.fetch_weights())

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        """A matrix is [outputs, inputs]. A merged tensor is float32, so that it is rounded only once."""
        module, _, leaf = name.rpartition(".")
        for whole in (name, f"{module}.base_layer.{leaf}"):  # trained outright, or saved alongside
            if whole in self._tensors:
                tensor = self._read(whole, *tensor.shape)
        if leaf == "bias" and f"{module}.lora_B.bias" in self._tensors:
            rank = len(self._tensors.read(f"{module}.lora_A.weight"))
            return tensor + self._scale(module, rank) * self._read(f"{module}.lora_B.bias", *tensor.shape)
        if leaf == "weight" and f"{module}.lora_A.weight" in self._tensors:
            return self._merge(module, tensor, "lora_A.weight", "lora_B.weight")
        if leaf == "weight" and f"{module}.lora_embedding_A" in self._tensors:
            return self._merge(module, tensor.T, "lora_embedding_A", "lora_embedding_B").T.contiguous()
        return tensor

    def refuse_leftovers(self, apart_from: Sequence[str] = ()) -> None:
        """`apart_from` are modules that text never reaches."""
        for name in self._tensors.unread():
            if name.partition(".")[0] not in apart_from:
                raise JobError(f"the adapter's `{name}` fits nothing in this model. {_WRONG_BASE}")

    def _merge(self, module: str, weight: Tensor, down_name: str, up_name: str) -> Tensor:
        outputs, inputs = weight.shape
        rank = len(self._tensors.read(f"{module}.{down_name}"))
        down = self._read(f"{module}.{down_name}", rank, inputs)
        up = self._read(f"{module}.{up_name}", outputs, rank)
        merged = torch.addmm(weight.float(), up, down, alpha=self._scale(module, rank))
        if self._settings.get("use_dora"):  # each output's length was trained apart from its direction
            merged *= (self._read(f"{module}.lora_magnitude_vector", outputs) / merged.norm(dim=1))[:, None]
        return merged

    def _scale(self, module: str, rank: int) -> float:
        alpha = self._settings.get("lora_alpha", 8)
        # A pattern matches the end of a module's full name, whose wrappers the short name has lost.
        names = [f"{wrapper}{module}" for wrapper in ("model.", "model.language_model.", "transformer.", "")]
        for pattern, own in (self._settings.get("alpha_pattern") or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                alpha = own
                break
        return float(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))

    def _read(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            raise JobError(f"the adapter's weights have no tensor `{name}`.")
        tensor = self._tensors.read(name)
        if tensor.shape != shape:
            found = tuple(tensor.shape)
            raise JobError(f"the adapter's `{name}` has the shape {found}, not {shape}. {_WRONG_BASE}")
        return tensor.float()
