"""A layer's mixture of experts: each token goes through the few gated MLPs that its router chose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from batchgen.engine.kernels.interface import Kernels, Linear

Gate = Callable[[Tensor], Tensor]  # [rows, 2 * inner] -> [rows, inner]. Families differ in it


@dataclass(frozen=True, eq=False)
class Stack:
    """One matrix of each expert."""

    weights: Tensor  # [experts, outputs, inputs]
    biases: Tensor | None  # [experts, outputs]

    def linears(self, kernels: Kernels) -> list[Linear]:
        biases = [None] * len(self.weights) if self.biases is None else self.biases
        return [kernels.linear(x.contiguous(), bias) for x, bias in zip(self.weights, biases, strict=True)]


class Mixture(Protocol):
    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Each token's experts, [T, K], and what each one's result is multiplied by. [T, H] -> [T, H]"""


@runtime_checkable
class GroupingKernels(Protocol):
    def mixture(self, up: Stack, gate: Gate, down: Stack) -> Mixture:
        """All the experts in one product for each stack."""


@dataclass(frozen=True)
class SeparateExperts:
    """One product for each expert in use. It reads the routing on the host, which a GPU would wait for."""

    ups: Sequence[Linear]
    gate: Gate
    downs: Sequence[Linear]

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))

        def multiply(linears: Sequence[Linear], rows: Tensor) -> Tensor:
            parts = zip(used, rows.contiguous().split(counts), strict=True)
            return torch.cat([linears[expert](part) for expert, part in parts])

        outputs = multiply(self.downs, self.gate(multiply(self.ups, x[order // chosen.shape[1]])))
        by_token = outputs[order.argsort()].view(*chosen.shape, -1)
        return (by_token.float() * shares[..., None]).sum(1).to(x.dtype)
