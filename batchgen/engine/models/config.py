"""A model's shape and files, as plain values. Loads no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from batchgen.engine.models.quantized.settings import Quantization


@dataclass(frozen=True)
class VisionConfig:
    """The shape of a vision tower, which reads a picture as square tiles."""

    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    tile_edge: int  # in pixels
    patch_size: int
    merge: int  # a token stands for a square of patches with this edge
    norm_epsilon: float

    @property
    def side(self) -> int:
        """Of a tile, in patches."""
        return self.tile_edge // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    @property
    def num_parameters(self) -> int:
        return self.num_layers * self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)


@dataclass(frozen=True)
class ModelConfig:
    """What is known of every model, whichever path runs it."""

    model_type: str
    vocab_size: int
    context_length: int
    num_parameters: int
    stored_dtype: str
    quantization: Quantization | None = field(default=None, kw_only=True)
    vision: VisionConfig | None = field(default=None, kw_only=True)  # set if it can be shown pictures


@dataclass(frozen=True)
class DeltaConfig:
    """The shape of a model's recurrent layers."""

    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm_epsilon: float

    @property
    def num_parameters(self) -> int:
        return self.hidden_size * (2 * self.key_heads * self.key_dim + 3 * self.value_heads * self.value_dim)


@dataclass(frozen=True)
class LayerConfig:
    delta: DeltaConfig | None  # set for a recurrent layer, which has no attention
    window: int | None
    rope: str | None  # a key of `DecoderConfig.ropes`


@dataclass(frozen=True)
class DecoderConfig(ModelConfig):
    """A model of the fused decoder."""

    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    ropes: Mapping[str, Mapping[str, Any]]
    norm_epsilon: float
    norm_offset: float  # added to the stored weights of each norm
    output_norms: bool  # each block's output is normalised too, before it joins the residual
    head_norms: bool
    gated_attention: bool  # attention's result is scaled by a sigmoid gate, stored among the queries
    activation: Literal["silu", "gelu_tanh"]
    embedding_scale: float
    attention_scale: float
    query_growth: tuple[int, float] | None  # (n, gain): queries scale by 1 + gain * log(1 + position // n)
    attention_softcap: float | None
    logit_softcap: float | None
    tied_embeddings: bool

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """One layer's matrices as (outputs, inputs): QKV, attention output, gate and up, down."""
        hidden, inner = self.hidden_size, self.intermediate_size
        qkv = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        return [(qkv, hidden), (hidden, self.num_heads * self.head_dim), (2 * inner, hidden), (hidden, inner)]


@dataclass(frozen=True)
class AdapterSource:
    settings: Mapping[str, Any]  # adapter_config.json
    fetch_weights: Callable[[], Sequence[Path]]


@dataclass(frozen=True)
class ModelSource:
    config: ModelConfig
    folder: Path  # holds config.json, and the weights once they are fetched
    fetch_weights: Callable[[], Sequence[Path]]  # called only when the model is known to fit
    adapter: AdapterSource | None = None
