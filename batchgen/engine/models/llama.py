"""The Llama decoder, over a flat batch of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.interface import Heads, Kernels, Linear, PagedAttention
from batchgen.engine.models.config import ModelConfig
from batchgen.engine.models.rotary import Rotary
from batchgen.engine.models.weights import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self.kernels_name = kernels.name
        self.precision = str(kernels.dtype).removeprefix("torch.")
        self._rotary = Rotary(config.head_dim, config.rope)
        self._embedding = weights.get("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        self._layers = [self._load_layer(weights, f"model.layers.{i}") for i in range(config.num_layers)]
        self._final_norm = weights.get("model.norm.weight", config.hidden_size).float()
        head = "model.embed_tokens.weight" if config.tied_embeddings else "lm_head.weight"
        self._head = kernels.output_head(weights.get(head, config.vocab_size, config.hidden_size))

    def new_cache(self, num_pages: int) -> list[PagedAttention]:
        config = self.config
        heads = Heads(config.num_heads, config.num_kv_heads, config.head_dim, config.head_dim**-0.5)
        return [self.kernels.attention(heads, num_pages) for _ in self._layers]

    def forward(self, batch: Batch, cache: list[PagedAttention]) -> Tensor:
        kernels, epsilon = self.kernels, self.config.norm_epsilon
        rotation = self._rotary(batch.positions)
        queries = torch.arange(len(batch.tokens), dtype=torch.int32)
        x = self._embedding[batch.tokens].to(kernels.dtype)  # [T, H]
        residual = torch.zeros(x.shape, dtype=torch.float32)
        for layer, attention in zip(self._layers, cache, strict=True):
            qkv = layer.qkv(kernels.add_rms_norm(x, residual, layer.attention_norm, epsilon))
            if layer is self._layers[-1]:  # from tokens that choose nothing, only keys and values are needed
                queries, residual = batch.choosers, residual[batch.choosers]
            x = layer.attention_out(attention(qkv, rotation, batch, queries))
            x = layer.gate_up(kernels.add_rms_norm(x, residual, layer.mlp_norm, epsilon))
            x = layer.down(kernels.silu_mul(x))
        return kernels.add_rms_norm(x, residual, self._final_norm, epsilon)  # [N, H]

    def head(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        return self._head(hidden, tokens)

    def _load_layer(self, weights: Weights, prefix: str) -> Layer:
        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

        def stacked(block: str, inputs: int, **outputs: int) -> Linear:
            parts = {f"{prefix}.{block}.{name}": size for name, size in outputs.items()}
            weight = torch.cat([weights.get(f"{part}.weight", size, inputs) for part, size in parts.items()])
            if not any(f"{part}.bias" in weights for part in parts):
                return self.kernels.linear(weight, None)
            bias = torch.cat([weights.get(f"{part}.bias", size) for part, size in parts.items()])
            return self.kernels.linear(weight, bias)

        def norm(name: str) -> Tensor:
            return weights.get(f"{prefix}.{name}.weight", hidden).to(torch.float32, copy=True)

        return Layer(
            attention_norm=norm("input_layernorm"),
            qkv=stacked("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            attention_out=stacked("self_attn", queries, o_proj=hidden),
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=stacked("mlp", hidden, gate_proj=inner, up_proj=inner),
            down=stacked("mlp", inner, down_proj=hidden),
        )
