"""Loads a gated delta-rule layer, the recurrent layer of Qwen3.5 and Qwen3-Next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.kernels.interface import DeltaRule, Kernels, Linear
from batchgen.engine.models.config import DeltaConfig
from batchgen.engine.models.shard import WHOLE, Shard
from batchgen.engine.models.weights import Weights


@dataclass(frozen=True)
class DeltaMixer:
    inputs: Linear
    rule: DeltaRule
    out: Linear


def load_delta_mixer(
    config: DeltaConfig, weights: Weights, name: str, kernels: Kernels, shard: Shard = WHOLE
) -> DeltaMixer:
    heads, values = config.value_heads, config.value_heads * config.value_dim
    channels = 2 * config.key_heads * config.key_dim + values

    def small(part: str, *shape: int) -> Tensor:
        return weights.get(f"{name}.{part}", *shape).to(torch.float32, copy=True)

    def matrix(part: str, outputs: int) -> Tensor:
        return weights.get(f"{name}.in_proj_{part}.weight", outputs, config.hidden_size)

    if f"{name}.in_proj_qkvz.weight" in weights:
        group = heads // config.key_heads
        sizes = [config.key_dim] * 2 + [group * config.value_dim] * 2
        parts = _ungroup(matrix("qkvz", channels + values), sizes) + _ungroup(
            matrix("ba", 2 * heads), [group] * 2
        )
    else:
        parts = [matrix("qkv", channels), matrix("z", values), matrix("b", heads), matrix("a", heads)]
    units, own = config.key_heads, len(shard.share(config.key_heads))
    convolved = (*[units * config.key_dim] * 2, values)
    convolution = shard.cut(small("conv1d.weight", channels, 1, config.taps)[:, 0], units, *convolved)
    rule = DeltaRule(
        *(own, heads // units * own, config.key_dim, config.value_dim),
        convolution=convolution.T.contiguous(),
        decay_rate=shard.cut(small("A_log", heads), units).exp(),
        decay_bias=shard.cut(small("dt_bias", heads), units),
        norm=small("norm.weight", config.value_dim),
        epsilon=config.norm_epsilon,
    )
    inputs = kernels.linear(shard.cut(torch.cat(parts), units, *convolved, values, heads, heads), None)
    out = weights.get(f"{name}.out_proj.weight", config.hidden_size, values)
    return DeltaMixer(inputs, rule, shard.second_matrix(kernels, (out, None), units))


def _ungroup(matrix: Tensor, sizes: list[int]) -> list[Tensor]:
    """Qwen3-Next keeps each key head's rows of several matrices together."""
    return [part.flatten(0, 1) for part in matrix.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)]
