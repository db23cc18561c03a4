"""What every built model offers, whichever path runs it."""

from typing import Protocol

from batchgen.engine.core import EngineModel
from batchgen.engine.kernels.interface import Heads, Kernels
from batchgen.engine.models.config import ModelConfig


class BuiltModel(EngineModel, Protocol):
    kernels: Kernels
    attention_layers: list[Heads]
    cache_bytes_per_token: int

    @property
    def config(self) -> ModelConfig: ...
