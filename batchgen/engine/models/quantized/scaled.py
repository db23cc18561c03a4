"""A quantized matrix as narrow values and their scales, which is what each safetensors format comes to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.kernels.packed import Packed, pack
from batchgen.engine.models.quantized.settings import Quantization, common_group


@dataclass(frozen=True, eq=False)
class Scaled:
    """A weight is its value less its block's zero point, times its block's scale."""

    values: Tensor  # [outputs, inputs]
    scales: Tensor  # float32, one for each block, as are the zero points
    zeros: Tensor | None
    block: tuple[int, int]  # the outputs and inputs that share a scale
    groups: Tensor | None  # each input's column of `scales`, where the inputs of a group are not neighbours
    bits: int

    @classmethod
    def checked(
        cls,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        groups: Tensor | None,
        settings: Quantization,
        bits: int = 8,
    ) -> "Scaled":
        if not scales.is_floating_point():
            raise ValueError(f"its scales are of the type {scales.dtype}")
        scales = scales.float() if scales.dim() == 2 else scales.float().reshape(-1, 1)
        if not scales.isfinite().all():
            raise ValueError("its scales are not all finite")
        block = _block(values, scales, settings)
        if groups is not None and (groups == -1).all():  # which stands for no order
            groups = None
        if groups is not None and (
            groups.shape != values.shape[1:] or groups.min() < 0 or groups.max() >= scales.shape[1]
        ):
            raise ValueError("its `g_idx` does not give each input a group")
        zeros = None if zeros is None else zeros.float().reshape(scales.shape)
        return cls(values, scales, zeros, block, groups, bits)

    def unpacked(self) -> Tensor:
        """Float32."""
        rows, columns = (
            torch.arange(n) // size for n, size in zip(self.values.shape, self.block, strict=True)
        )
        columns = columns if self.groups is None else self.groups.long()
        result = self.values.to(torch.float32, memory_format=torch.contiguous_format)
        if self.zeros is not None:
            result -= self.zeros[rows][:, columns]
        return result.mul_(self.scales[rows][:, columns]).contiguous()

    def packed(self) -> Packed | None:
        """None if it does not fit that layout."""
        (height, size), values, order = self.block, self.values, None
        places = torch.arange(values.shape[1])
        if (
            self.bits != 4
            or self.zeros is None
            or height > 1
            or not (group := common_group(size, len(places)))
        ):
            return None
        if self.groups is not None and not (self.groups == places // size).all():
            groups, order = self.groups.sort(stable=True)
            if not (groups == places // size).all():
                return None
            values = values.contiguous().index_select(1, order)
        own = places[::group] // size
        return pack(values, self.scales[:, own], (-self.zeros * self.scales)[:, own], group, order)


def _block(values: Tensor, scales: Tensor, settings: Quantization) -> tuple[int, int]:
    """A block or a group, a channel, or the whole matrix."""
    outputs, inputs = values.shape
    for height, width in (*sorted(settings.blocks), (1, inputs), (outputs, inputs)):
        if width > 0 and scales.shape == (-(-outputs // height), -(-inputs // width)):
            return height, width
    raise ValueError(
        f"scales of the shape {tuple(scales.shape)} do not fit {(outputs, inputs)} values, "
        "in the groups or blocks that config.json gives"
    )
