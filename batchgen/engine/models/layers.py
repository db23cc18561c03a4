"""Turns a checkpoint's tensors into the fused decoder's layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from batchgen.engine.kernels.interface import Activation, HeadNorm, Heads, Kernels, Linear, OutputHead
from batchgen.engine.kernels.packed import Packed, keeps_packed, layout, plain, stack
from batchgen.engine.models.config import DecoderConfig, LayerConfig
from batchgen.engine.models.delta import DeltaMixer, load_delta_mixer
from batchgen.engine.models.shard import Shard, mlp_units
from batchgen.engine.models.tensors import Rows
from batchgen.engine.models.weights import Weights
from batchgen.engine.resources import release_freed_memory
from batchgen.errors import JobError

OTHER_MODALITIES = ("vision_tower", "visual", "multi_modal_projector", "vision_model", "connector")


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor | Packed  # [outputs, inputs]
    bias: Tensor | None

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "_Matrix":
        weight = self.weight.with_rows(change) if isinstance(self.weight, Packed) else change(self.weight)
        return _Matrix(weight, None if self.bias is None else change(self.bias))


def _stack(parts: Sequence[_Matrix]) -> _Matrix:
    biases = [part.bias for part in parts if part.bias is not None]
    return _Matrix(stack([part.weight for part in parts]), torch.cat(biases) if biases else None)


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    heads: Heads
    rope: str | None
    gate: Linear | None
    out: Linear


@dataclass(frozen=True)
class Layer:
    mixer_norm: Tensor
    mixer: Attention | DeltaMixer
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class LayerLoader:
    def __init__(self, config: DecoderConfig, weights: Weights, kernels: Kernels, shard: Shard) -> None:
        self._shard = shard
        self._config = config
        self._weights = weights
        self._kernels = kernels

    def embedding_and_head(self) -> tuple[Rows, OutputHead]:
        config, weights, kernels = self._config, self._weights, self._kernels
        shape = (config.vocab_size, config.hidden_size)
        tied = config.tied_embeddings and "lm_head.weight" not in weights
        if kernels.device.type == "cpu":  # a view of its file, of which only the rows in use take memory
            embedding = weights.rows("embed_tokens.weight", *shape)
        else:
            embedding = whole = weights.get("embed_tokens.weight", *shape).to(kernels.device, kernels.dtype)
            if tied and not weights.adapter:
                return whole, kernels.output_head(whole)
        head = weights.get("lm_head.weight", *shape, stored_as="embed_tokens.weight" if tied else None)
        return embedding, kernels.output_head(head[:1] if self._shard.rank else head)  # the first chooses

    def layer(self, number: int) -> Layer:
        layer = self._layer(number)
        self._release()
        return layer

    def norm(self, name: str, width: int) -> Tensor:
        weight = self._weights.get(f"{name}.weight", width)
        return weight.to(self._kernels.device, torch.float32) + self._config.norm_offset

    def rope_divisors(self) -> Tensor | None:
        """A GGUF file has what Llama 3 divides each rotary frequency by, and not the settings behind it."""
        if "rope_divisors.weight" not in self._weights:
            return None
        return self._weights.get("rope_divisors.weight", self._config.head_dim // 2)

    def refuse_leftovers(self) -> None:
        """A layer's tensor that nothing asked for is a feature that would be silently missing."""
        layers = tuple(f"layers.{number}." for number in range(self._config.num_layers))
        for name in self._weights.tensors.unread():
            if name.startswith(layers) and not name.endswith("inv_freq"):
                raise JobError(
                    f"the weights hold `{name}`, which no `{self._config.model_type}` model has. "
                    "Check that config.json names the right `model_type`."
                )
        if self._weights.adapter:
            self._weights.adapter.refuse_leftovers(apart_from=OTHER_MODALITIES)

    def _layer(self, number: int) -> Layer:
        config, layer, name = self._config, self._config.layers[number], f"layers.{number}"
        hidden, inner, units = config.hidden_size, config.intermediate_size, mlp_units(config)
        kernels, shard = self._kernels, self._shard
        mixer: Attention | DeltaMixer
        if layer.delta:
            mixer = load_delta_mixer(layer.delta, self._weights, f"{name}.linear_attn", kernels, shard)
        else:
            mixer = self._attention(f"{name}.self_attn", layer)
        if f"{name}.mlp.gate_up_proj.weight" in self._weights:
            gate_up = self._stacked(f"{name}.mlp", hidden, gate_up_proj=2 * inner)
        else:
            gate_up = self._stacked(f"{name}.mlp", hidden, gate_proj=inner, up_proj=inner)
        down = self._second(self._stacked(f"{name}.mlp", inner, down_proj=hidden), units)
        mlp_norm = f"{name}.post_attention_layernorm"
        if config.output_norms:
            mixer = replace(mixer, out=self._normalised(mixer.out, mlp_norm))
            down = self._normalised(down, f"{name}.post_feedforward_layernorm")
            mlp_norm = f"{name}.pre_feedforward_layernorm"
        return Layer(
            mixer_norm=self.norm(f"{name}.input_layernorm", hidden),
            mixer=mixer,
            mlp_norm=self.norm(mlp_norm, hidden),
            gate_up=self._first(gate_up, units, inner, inner, activation=config.activation),
            down=down,
        )

    def _attention(self, name: str, layer: LayerConfig) -> Attention:
        config, shard = self._config, self._shard
        hidden, units = config.hidden_size, config.num_kv_heads
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        gate = norm = None
        if f"{name}.qkv_proj.weight" in self._weights:
            matrix = self._stacked(name, hidden, qkv_proj=queries + 2 * keys)
            qkv = self._first(matrix, units, queries, keys, keys)
        elif config.gated_attention:
            both = self._stacked(name, hidden, q_proj=2 * queries, k_proj=keys, v_proj=keys)
            rows = torch.arange(both.weight.shape[0])  # each head's queries are followed by its gates
            is_gate = (rows < 2 * queries) & (rows // config.head_dim % 2 == 1)
            qkv = self._first(both.with_rows(lambda x: x[~is_gate]), units, queries, keys, keys)
            gate = self._first(both.with_rows(lambda x: x[is_gate]), units)
        else:
            qkv = self._side_by_side(
                self._parts(name, hidden, q_proj=queries, k_proj=keys, v_proj=keys), units
            )
        out = self._second(self._stacked(name, queries, o_proj=hidden), units)
        if config.head_norms:
            query, key = (self.norm(f"{name}.{part}", config.head_dim) for part in ("q_norm", "k_norm"))
            norm = HeadNorm(query, key, config.norm_epsilon)
        own = len(shard.share(units))
        shape = (config.num_heads // units * own, own, config.head_dim)
        heads = Heads(*shape, config.attention_scale, layer.window, config.attention_softcap, norm)
        return Attention(qkv, heads, layer.rope, gate, out)

    def _stacked(self, block: str, inputs: int, **outputs: int) -> _Matrix:
        """One weight and bias for several matrices that have the same input."""
        return _stack(self._parts(block, inputs, **outputs))

    def _parts(self, block: str, inputs: int, **outputs: int) -> list[_Matrix]:
        """All have a bias, or none has."""
        self._release()
        weights, parts = self._weights, {f"{block}.{name}": size for name, size in outputs.items()}
        read = weights.packed if keeps_packed(self._kernels) else weights.get
        biased = any(f"{part}.bias" in weights for part in parts)
        return [
            _Matrix(
                read(f"{part}.weight", size, inputs), weights.get(f"{part}.bias", size) if biased else None
            )
            for part, size in parts.items()
        ]

    def _side_by_side(self, parts: Sequence[_Matrix], units: int) -> Linear:
        """One product for each run of them that is stored alike, so that none is unpacked to join another."""
        runs = (list(run) for _, run in groupby(parts, lambda part: layout(part.weight)))
        linears = [self._first(_stack(run), units, *(part.weight.shape[0] for part in run)) for run in runs]
        return linears[0] if len(linears) == 1 else lambda x: torch.cat([each(x) for each in linears], dim=1)

    def _first(
        self, matrix: _Matrix, units: int, *sections: int, activation: Activation | None = None
    ) -> Linear:
        """This shard's outputs of a block's first matrix."""
        own, kernels = matrix.with_rows(lambda x: self._shard.cut(x, units, *sections)), self._kernels
        if isinstance(own.weight, Packed) and keeps_packed(kernels):
            return kernels.packed_linear(own.weight, own.bias, activation)
        weight = plain(own.weight)
        return (
            kernels.gated_linear(weight, own.bias, activation)
            if activation
            else kernels.linear(weight, own.bias)
        )

    def _second(self, matrix: _Matrix, units: int) -> Linear:
        """A block's second matrix, of which this shard has some inputs."""
        weight, kernels, shard = matrix.weight, self._kernels, self._shard
        if isinstance(weight, Packed) and keeps_packed(kernels):
            if shard.size == 1:
                return kernels.packed_linear(weight, matrix.bias, None)
            share, width = shard.share(units), weight.shape[1] // units
            if own := weight.with_inputs(share.start * width, share.stop * width):
                linear = kernels.packed_linear(own, None if shard.rank else matrix.bias, None)
                return lambda x: shard.add_up(linear(x))
        return shard.second_matrix(kernels, (plain(weight), matrix.bias), units)

    def _release(self) -> None:
        """The copies that reading a quantized matrix frees would otherwise add a quarter to the model."""
        if self._config.quantization:
            release_freed_memory()

    def _normalised(self, linear: Linear, name: str) -> Linear:
        kernels, epsilon = self._kernels, self._config.norm_epsilon
        weight = self.norm(name, self._config.hidden_size)
        return lambda x: kernels.rms_norm(linear(x), weight, epsilon)
