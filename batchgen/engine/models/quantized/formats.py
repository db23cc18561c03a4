"""How each format stores a matrix of [outputs, inputs]."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.models.quantized.scaled import Scaled
from batchgen.engine.models.quantized.settings import Quantization

Parts = Mapping[str, Tensor]  # by the last word of each tensor's name

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class Format:
    """`read` raises KeyError for a part that is missing, and ValueError for parts that disagree."""

    values: str
    dtypes: tuple[str, ...]  # that the values may have, in safetensors' words
    scales: tuple[str, ...]  # one of which must be there
    others: tuple[str, ...]
    read: Callable[[Parts, Quantization], list[Scaled]]  # one matrix, or each of a stack of experts


def _scaled(parts: Parts, settings: Quantization) -> list[Scaled]:
    """A byte for each value. Despite its name, `weight_scale_inv` multiplies too."""
    values, scales = parts["weight"], parts.get("weight_scale_inv", parts.get("weight_scale"))
    assert scales is not None
    zeros = parts["weight_zero_point"] if settings.needs_zero_points else parts.get("weight_zero_point")
    if values.dim() == 3 and zeros is None:
        return [Scaled.checked(x, own, None, None, settings) for x, own in zip(values, scales, strict=True)]
    return [Scaled.checked(values, scales, zeros, parts.get("weight_g_idx"), settings)]


def _packed(parts: Parts, settings: Quantization) -> list[Scaled]:
    """compressed-tensors stores signed values with half their range added, and packs zeros by output."""
    words, (outputs, inputs) = parts["weight_packed"], parts["weight_shape"].tolist()
    bits, scales = _bits(inputs, words.shape[1], settings), parts["weight_scale"]
    zeros = parts["weight_zero_point"] if settings.needs_zero_points else parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[:outputs]
    else:
        zeros = (torch.zeros(scales.shape) if zeros is None else zeros.float()) + (1 << (bits - 1))
    values = _fields(words, bits)[:, :inputs]
    return [Scaled.checked(values, scales, zeros, parts.get("weight_g_idx"), settings, bits)]


def _awq(parts: Parts, settings: Quantization) -> list[Scaled]:
    values, zeros = (
        _fields(parts[name], 4).T.contiguous().unflatten(0, (-1, 8))[:, _AWQ_ORDER].flatten(0, 1)
        for name in ("qweight", "qzeros")
    )
    return [Scaled.checked(values, parts["scales"].T, zeros, None, settings, 4)]


def _gptq(parts: Parts, settings: Quantization) -> list[Scaled]:
    words, zeros = parts["qweight"], parts["qzeros"]
    bits = _bits(words.shape[1], zeros.shape[1], settings)
    if settings.method == "gptq":
        # Each zero point is stored less one. A zero borrows from its neighbour, so whole words are added.
        zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
    values, zeros = _fields(words.T, bits), _fields(zeros, bits).T
    return [Scaled.checked(values, parts["scales"].T, zeros, parts.get("g_idx"), settings, bits)]


def _bits(values: int, words: int, settings: Quantization) -> int:
    for bits in sorted(settings.bits):
        if -(-values * bits // 32) == words:
            return bits
    raise ValueError(f"{words} words do not hold {values} values of the size that config.json gives")


def _fields(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> [rows, values] as bytes, from each word's lowest bits up."""
    fields, width = words.contiguous().view(torch.uint8), 8
    while (width := width // 2) >= bits:  # each byte becomes two, with a half of it in each
        wide = fields.short()
        wide |= wide << (8 - width)
        fields = wide.bitwise_and_(0x0101 * ((1 << width) - 1)).view(torch.uint8)
    return fields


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
