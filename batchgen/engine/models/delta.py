"""Loads a gated delta-rule layer, the recurrent layer of Qwen3.5 and Qwen3-Next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.kernels.interface import DeltaRule, Kernels, Linear
from batchgen.engine.models.config import DeltaConfig
from batchgen.engine.models.weights import Weights


@dataclass(frozen=True)
class DeltaMixer:
    inputs: Linear
    rule: DeltaRule
    out: Linear


def load_delta_mixer(config: DeltaConfig, weights: Weights, name: str, kernels: Kernels) -> DeltaMixer:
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
    rule = DeltaRule(
        *(config.key_heads, heads, config.key_dim, config.value_dim),
        convolution=small("conv1d.weight", channels, 1, config.taps)[:, 0].T.contiguous(),
        decay_rate=small("A_log", heads).exp(),
        decay_bias=small("dt_bias", heads),
        norm=small("norm.weight", config.value_dim),
        epsilon=config.norm_epsilon,
    )
    out = weights.get(f"{name}.out_proj.weight", config.hidden_size, values)
    return DeltaMixer(kernels.linear(torch.cat(parts), None), rule, kernels.linear(out, None))


def _ungroup(matrix: Tensor, sizes: list[int]) -> list[Tensor]:
    """Qwen3-Next keeps each key head's rows of several matrices together."""
    return [part.flatten(0, 1) for part in matrix.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)]
