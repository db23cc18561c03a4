"""A matrix of 4-bit values, in the one layout that every format is brought to."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeGuard

import torch
from torch import Tensor

from batchgen.engine.kernels.interface import Activation, Kernels, Linear

GROUPS = (32, 64, 128)


@dataclass(frozen=True, eq=False)
class Packed:
    """A weight is its value times its group's scale, plus its group's low. The last group may be short."""

    words: (
        Tensor  # int32 [outputs, inputs / 8]. Byte n has value n in its low half, and n + 4 in its high half
    )
    scales: Tensor  # float32 [outputs, groups], as are the lows
    lows: Tensor
    group: int  # of consecutive values: one of GROUPS
    order: Tensor | None = None  # int32: the input that each of a row's values multiplies, if not its own

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], 8 * self.words.shape[1]

    def unpacked(self) -> Tensor:
        """Float32 [outputs, inputs]."""
        four = self.words.contiguous().view(torch.uint8).unflatten(1, (-1, 4))
        values = torch.cat([four & 15, four >> 4], dim=2).flatten(1).float()
        scales, lows = (
            x.repeat_interleave(self.group, 1)[:, : self.shape[1]] for x in (self.scales, self.lows)
        )
        values.mul_(scales).add_(lows)
        return values if self.order is None else values[:, self.order.argsort()]

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        """`change` picks or moves the rows of a tensor."""
        return replace(self, words=change(self.words), scales=change(self.scales), lows=change(self.lows))

    def with_inputs(self, start: int, stop: int) -> "Packed | None":
        """None if that range cannot be made of whole groups."""
        if self.order is not None or start % GROUPS[0] or stop % GROUPS[0]:
            return None
        group = math.gcd(self.group, start)
        own = torch.arange(start, stop, group) // self.group
        return Packed(self.words[:, start // 8 : stop // 8], self.scales[:, own], self.lows[:, own], group)


class PackedKernels(Kernels, Protocol):
    """A set of kernels that multiplies by such a matrix without keeping it unpacked."""

    def packed_linear(self, weight: Packed, bias: Tensor | None, activation: Activation | None) -> Linear:
        """`linear`, or with an activation `gated_linear`."""


def keeps_packed(kernels: Kernels) -> TypeGuard[PackedKernels]:
    """`quantize: int8` rounds every matrix in its own way."""
    return hasattr(kernels, "packed_linear") and not kernels.quantized


def pack(values: Tensor, scales: Tensor, lows: Tensor, group: int, order: Tensor | None = None) -> Packed:
    """`values` are bytes under 16, [outputs, inputs]. Inputs are a multiple of the least group."""
    eight = values.contiguous().view(torch.int64)
    words = (eight >> 28).bitwise_or_(eight).int()
    return Packed(words, scales, lows, group, None if order is None else order.int())


def random_packed(outputs: int, inputs: int, group: int, reordered: bool = False, seed: int = 0) -> Packed:
    """For checks. Scales have either sign, as in GGUF."""
    generator, shape = torch.Generator().manual_seed(seed), (outputs, -(-inputs // group))
    values = torch.randint(16, (outputs, inputs), dtype=torch.uint8, generator=generator)
    scales, zeros = (
        torch.randn(shape, generator=generator) / 64,
        6 + 3 * torch.rand(shape, generator=generator),
    )
    order = torch.randperm(inputs, generator=generator) if reordered else None
    return pack(values, scales, -zeros * scales, group, order)


def stack(parts: Sequence[Tensor | Packed]) -> Tensor | Packed:
    """The rows of them all, which stay packed if all are packed alike."""
    packed = [part for part in parts if isinstance(part, Packed)]
    if packed and len(set(map(layout, parts))) == 1:
        words, scales, lows = map(torch.cat, zip(*((x.words, x.scales, x.lows) for x in packed), strict=True))
        return replace(packed[0], words=words, scales=scales, lows=lows)
    return torch.cat([plain(part) for part in parts])


def plain(weight: Tensor | Packed) -> Tensor:
    return weight.unpacked() if isinstance(weight, Packed) else weight


def layout(weight: Tensor | Packed) -> Hashable:
    """Equal for matrices that can be stacked as they are."""
    if not isinstance(weight, Packed):
        return None
    return weight.group, None if weight.order is None else weight.order.numpy().tobytes()
