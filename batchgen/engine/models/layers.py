"""Turns a checkpoint's tensors into the fused decoder's layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.kernels.interface import HeadNorm, Heads, Kernels, Linear, OutputHead
from batchgen.engine.models.config import DecoderConfig
from batchgen.engine.models.weights import Weights
from batchgen.errors import JobError


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    heads: Heads
    rope: str | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class LayerLoader:
    def __init__(self, config: DecoderConfig, weights: Weights, kernels: Kernels) -> None:
        self._config = config
        self._weights = weights
        self._kernels = kernels

    def embedding_and_head(self) -> tuple[Tensor, OutputHead]:
        config, device = self._config, self._kernels.device
        shape = (config.vocab_size, config.hidden_size)
        embedding = self._weights.get("embed_tokens.weight", *shape).to(device)
        name = "embed_tokens.weight" if config.tied_embeddings else "lm_head.weight"
        # On the CPU the embedding stays a view of its file, of which only the rows in use take memory.
        shared = config.tied_embeddings and device.type != "cpu"
        return embedding, self._kernels.output_head(embedding if shared else self._weights.get(name, *shape))

    def layer(self, number: int) -> Layer:
        config, name = self._config, f"layers.{number}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        if f"{attention}.qkv_proj.weight" in self._weights:
            qkv = self._stacked(attention, hidden, qkv_proj=queries + 2 * keys)
            gate_up = self._stacked(mlp, hidden, gate_up_proj=2 * inner)
        else:
            qkv = self._stacked(attention, hidden, q_proj=queries, k_proj=keys, v_proj=keys)
            gate_up = self._stacked(mlp, hidden, gate_proj=inner, up_proj=inner)
        attention_out = self._stacked(attention, queries, o_proj=hidden)
        down = self._stacked(mlp, inner, down_proj=hidden)
        mlp_norm = f"{name}.post_attention_layernorm"
        if config.output_norms:
            attention_out = self._normalised(attention_out, mlp_norm)
            down = self._normalised(down, f"{name}.post_feedforward_layernorm")
            mlp_norm = f"{name}.pre_feedforward_layernorm"
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            qkv=qkv,
            heads=self._heads(attention, config.layers[number].window),
            rope=config.layers[number].rope,
            attention_out=attention_out,
            mlp_norm=self.norm(mlp_norm, hidden),
            gate_up=gate_up,
            down=down,
        )

    def norm(self, name: str, width: int) -> Tensor:
        weight = self._weights.get(f"{name}.weight", width)
        return weight.to(self._kernels.device, torch.float32) + self._config.norm_offset

    def refuse_leftovers(self) -> None:
        """A layer's tensor that nothing asked for is a feature that would be silently missing."""
        layers = tuple(f"layers.{number}." for number in range(self._config.num_layers))
        for name in self._weights.unread():
            if name.startswith(layers) and not name.endswith("inv_freq"):
                raise JobError(
                    f"the weights hold `{name}`, which no `{self._config.model_type}` model has. "
                    "Check that config.json names the right `model_type`."
                )

    def _heads(self, attention: str, window: int | None) -> Heads:
        config, norm = self._config, None
        if config.head_norms:
            query, key = (self.norm(f"{attention}.{name}", config.head_dim) for name in ("q_norm", "k_norm"))
            norm = HeadNorm(query, key, config.norm_epsilon)
        shape = (config.num_heads, config.num_kv_heads, config.head_dim)
        return Heads(*shape, config.attention_scale, window, config.attention_softcap, norm)

    def _stacked(self, block: str, inputs: int, **outputs: int) -> Linear:
        """One matrix for several that have the same input."""
        weights, parts = self._weights, {f"{block}.{name}": size for name, size in outputs.items()}
        weight = torch.cat([weights.get(f"{part}.weight", size, inputs) for part, size in parts.items()])
        if not any(f"{part}.bias" in weights for part in parts):
            return self._kernels.linear(weight, None)
        bias = torch.cat([weights.get(f"{part}.bias", size) for part, size in parts.items()])
        return self._kernels.linear(weight, bias)

    def _normalised(self, linear: Linear, name: str) -> Linear:
        kernels, epsilon = self._kernels, self._config.norm_epsilon
        weight = self.norm(name, self._config.hidden_size)
        return lambda x: kernels.rms_norm(linear(x), weight, epsilon)
