"""A model's shape, read from its config.json without importing torch or transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgen.errors import JobError

ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_epsilon: float
    rope: Mapping[str, Any]
    tied_embeddings: bool

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "ModelConfig":
        """Refuses whatever the decoder would otherwise run with a feature missing."""
        if raw.get("model_type") != "llama":
            raise JobError(
                f"the architecture `{raw.get('model_type')}` is not supported. "
                "Use a Llama-architecture model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
            )
        if raw.get("quantization_config"):
            raise JobError("quantized checkpoints are not supported. Use the model's unquantized release.")
        if raw.get("hidden_act", "silu") != "silu":
            raise JobError(f"the activation `{raw['hidden_act']}` is not supported, only `silu`.")
        rope = {"rope_theta": raw.get("rope_theta", 10000.0)}
        rope |= raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        if rope["rope_type"] not in ROPE_TYPES:
            raise JobError(
                f"rotary scaling `{rope['rope_type']}` is not supported, only {', '.join(ROPE_TYPES)}."
            )
        try:
            heads = raw["num_attention_heads"]
            return cls(
                vocab_size=raw["vocab_size"],
                hidden_size=raw["hidden_size"],
                intermediate_size=raw["intermediate_size"],
                num_layers=raw["num_hidden_layers"],
                num_heads=heads,
                num_kv_heads=raw.get("num_key_value_heads") or heads,
                head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
                context_length=raw.get("max_position_embeddings", 2048),
                norm_epsilon=raw.get("rms_norm_eps", 1e-6),
                rope=rope,
                tied_embeddings=raw.get("tie_word_embeddings", False),
            )
        except KeyError as error:
            raise JobError(f"the model's config.json has no {error}.") from error

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """One layer's matrices as (outputs, inputs): QKV, attention output, gate and up, down."""
        hidden, inner = self.hidden_size, self.intermediate_size
        qkv = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        return [(qkv, hidden), (hidden, self.num_heads * self.head_dim), (2 * inner, hidden), (hidden, inner)]

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim
