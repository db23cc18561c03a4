"""What every built model offers, whichever path runs it."""

from dataclasses import fields, replace
from typing import Protocol

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.core import Model, RecurrentModel
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.models.config import ModelConfig


class BuiltModel(RecurrentModel, Model, Protocol):
    kernels: Kernels
    cache_bytes_per_token: int

    @property
    def config(self) -> ModelConfig: ...


def on_device(batch: Batch, device: torch.device) -> Batch:
    """The same tensors if they are there already, as a captured CUDA graph's are."""
    if batch.tokens.device == device:
        return batch
    values = {field.name: getattr(batch, field.name) for field in fields(batch)}
    return replace(batch, **{name: x.to(device) for name, x in values.items() if isinstance(x, Tensor)})
