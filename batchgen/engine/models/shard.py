"""One process's part of a decoder that several of them compute together.

A block's first matrix is cut by its outputs and its second by its inputs, so a block needs one sum over
the processes. Attention is cut between key heads, and so each process caches only its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.kernels.interface import Kernels, Linear
from batchgen.engine.models.config import DecoderConfig

WeightAndBias = tuple[Tensor, Tensor | None]  # a weight of [outputs, inputs], and its bias


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    add_up: Callable[[Tensor], Tensor] = lambda x: x  # over all the shards

    def share(self, units: int) -> range:
        """The first shard's is never smaller than another's."""
        return range(-(-units * self.rank // self.size), -(-units * (self.rank + 1) // self.size))

    def cut(self, tensor: Tensor, units: int, *sections: int) -> Tensor:
        """Its rows of a stack of `sections`, each of which is made of `units` equal runs of rows."""
        if self.size == 1:
            return tensor
        own = self.share(units)
        parts = tensor.split(sections or len(tensor))
        return torch.cat([x.unflatten(0, (units, -1))[own.start : own.stop].flatten(0, 1) for x in parts])

    def second_matrix(self, kernels: Kernels, matrix: WeightAndBias, units: int) -> Linear:
        if self.size == 1:
            return kernels.linear(*matrix)
        weight, bias = matrix
        linear = kernels.linear(self.cut(weight.T, units).T.contiguous(), None if self.rank else bias)
        return lambda x: self.add_up(linear(x))


WHOLE = Shard()


def mlp_units(config: DecoderConfig) -> int:
    return config.intermediate_size // math.gcd(config.intermediate_size, 16)


def most_shards(config: DecoderConfig) -> int:
    recurrent = [layer.delta.key_heads for layer in config.layers if layer.delta]
    return min(config.num_kv_heads, mlp_units(config), *recurrent)
