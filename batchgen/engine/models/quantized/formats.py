"""How each format turns a matrix's stored tensors into float32 values, as [outputs, inputs]."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.models.quantized.settings import Quantization

Parts = Mapping[str, Tensor]  # by the last word of each tensor's name

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class Format:
    """`unpack` raises KeyError for a part that is missing, and ValueError for parts that disagree."""

    values: str
    dtypes: tuple[str, ...]  # that the values may have, in safetensors' words
    scales: tuple[str, ...]  # one of which must be there
    others: tuple[str, ...]
    unpack: Callable[[Parts, Quantization], Tensor]


def _scaled(parts: Parts, settings: Quantization) -> Tensor:
    """A byte for each value. Despite its name, `weight_scale_inv` multiplies too."""
    values, scales = parts["weight"], parts.get("weight_scale_inv", parts.get("weight_scale"))
    assert scales is not None
    zeros = parts["weight_zero_point"] if settings.needs_zero_points else parts.get("weight_zero_point")
    if values.dim() == 3 and zeros is None:  # a stack of experts
        return torch.stack(
            [_rescale(x, own, None, None, settings) for x, own in zip(values, scales, strict=True)]
        )
    return _rescale(values, scales, zeros, parts.get("weight_g_idx"), settings)


def _packed(parts: Parts, settings: Quantization) -> Tensor:
    """compressed-tensors stores signed values with half their range added, and packs zeros by output."""
    words, (outputs, inputs) = parts["weight_packed"], parts["weight_shape"].tolist()
    bits = _bits(inputs, words.shape[1], settings)
    half = 1 << (bits - 1)
    zeros = parts["weight_zero_point"] if settings.needs_zero_points else parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[:outputs] - half
    values = _fields(words, bits)[:, :inputs] - half
    return _rescale(values, parts["weight_scale"], zeros, parts.get("weight_g_idx"), settings)


def _awq(parts: Parts, settings: Quantization) -> Tensor:
    values, zeros = (
        _fields(parts[name], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _rescale(values, parts["scales"].T, zeros, None, settings)


def _gptq(parts: Parts, settings: Quantization) -> Tensor:
    words, zeros = parts["qweight"], parts["qzeros"]
    bits = _bits(words.shape[1], zeros.shape[1], settings)
    if settings.method == "gptq":
        # Each zero point is stored less one. A zero borrows from its neighbour, so whole words are added.
        zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
    values = _fields(words.T, bits)
    return _rescale(values, parts["scales"].T, _fields(zeros, bits).T, parts.get("g_idx"), settings)


def _bits(values: int, words: int, settings: Quantization) -> int:
    for bits in sorted(settings.bits):
        if -(-values * bits // 32) == words:
            return bits
    raise ValueError(f"{words} words do not hold {values} values of the size that config.json gives")


def _fields(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> [rows, values], from each word's lowest bits up."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return (words[..., None] >> shifts).bitwise_and_((1 << bits) - 1).flatten(1)


def _rescale(
    values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, settings: Quantization
) -> Tensor:
    """`groups` has each input's column of `scales`, where the inputs of a group are not neighbours."""
    if not scales.is_floating_point():
        raise ValueError(f"its scales are of the type {scales.dtype}")
    scales = scales.float() if scales.dim() == 2 else scales.float().reshape(-1, 1)
    if not scales.isfinite().all():
        raise ValueError("its scales are not all finite")
    (outputs, inputs), (height, width) = values.shape, _block(values, scales, settings)
    rows, columns = torch.arange(outputs) // height, torch.arange(inputs) // width
    if groups is not None and not (groups == -1).all():  # which stands for no order
        if groups.shape != columns.shape or groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise ValueError("its `g_idx` does not give each input a group")
        columns = groups.long()
    result = values.to(torch.float32, memory_format=torch.contiguous_format)
    if zeros is not None:
        result -= zeros.float().reshape(scales.shape)[rows][:, columns]
    return result.mul_(scales[rows][:, columns]).contiguous()


def _block(values: Tensor, scales: Tensor, settings: Quantization) -> tuple[int, int]:
    """The outputs and inputs that share a scale: a block or a group, a channel, or the whole matrix."""
    outputs, inputs = values.shape
    for height, width in (*sorted(settings.blocks), (1, inputs), (outputs, inputs)):
        if width > 0 and scales.shape == (-(-outputs // height), -(-inputs // width)):
            return height, width
    raise ValueError(
        f"scales of the shape {tuple(scales.shape)} do not fit {(outputs, inputs)} values, "
        "in the groups or blocks that config.json gives"
    )


_FP8 = ("F8_E4M3", "F8_E5M2")
_COMPRESSED = ("weight_zero_point", "weight_g_idx", "weight_shape")
_GPTQ = Format("qweight", ("I32",), ("scales",), ("qzeros", "g_idx"), _gptq)

FORMATS: Mapping[str, tuple[Format, ...]] = {
    "fp8": (Format("weight", _FP8, ("weight_scale", "weight_scale_inv"), (), _scaled),),
    "awq": (Format("qweight", ("I32",), ("scales",), ("qzeros",), _awq),),
    "gptq": (_GPTQ,),
    "gptq_v2": (_GPTQ,),
    "compressed-tensors": (
        Format("weight", (*_FP8, "I8"), ("weight_scale",), _COMPRESSED, _scaled),
        Format("weight_packed", ("I32",), ("weight_scale",), _COMPRESSED, _packed),
    ),
}
