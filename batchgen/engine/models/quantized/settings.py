"""Reads how a checkpoint is quantized from its config, and refuses what cannot be read. Loads no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from batchgen.errors import JobError

Raw = Mapping[str, Any]

INTEGER_BITS = (2, 4, 8)
LEAST_GROUP, LARGEST_GROUP = 32, 128  # of a matrix that stays packed
GGUF_PACKED = dict.fromkeys(("Q4_0", "Q4_1", "Q4_K"), LEAST_GROUP)  # types, and their groups
_KEYS = ("quantization_config", "compression_config", "quantization")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Quantization:
    """Layers may differ from each other, so a matrix's own tensors say which of the sizes are its."""

    method: Literal["fp8", "awq", "gptq", "gptq_v2", "compressed-tensors", "gguf", "mxfp4"]
    bits: frozenset[int] = frozenset()
    blocks: frozenset[tuple[int, int]] = frozenset()  # the outputs and inputs that share a scale
    needs_zero_points: bool = False
    header: Raw = field(default_factory=dict, repr=False)  # of a GGUF file
    may_stay_packed: bool = True
    reordered: bool = False  # the inputs of a group are not neighbours

    @property
    def by_transformers(self) -> bool:
        """Whether transformers unpacks it, always to bf16."""
        return self.method == "mxfp4"


def common_group(size: int, inputs: int) -> int | None:
    """What groups of `size` are split into, to stay packed. None if they cannot be."""
    group = LARGEST_GROUP if size >= inputs else math.gcd(size, LARGEST_GROUP)
    return None if group % LEAST_GROUP or inputs % LEAST_GROUP else group


def read_quantization(raw: Raw) -> Quantization | None:
    for section in (raw, raw.get("text_config") or {}):
        for key in _KEYS:
            if settings := section.get(key):
                usual = "mlx" if key == "quantization" else "bitsandbytes"
                method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else usual)
                return _read(method, settings, raw["model_type"])
    return None


def without_quantization(raw: Raw) -> Raw:
    """The config of the unpacked model."""
    plain = {key: value for key, value in raw.items() if key not in _KEYS}
    return (
        plain | {"text_config": without_quantization(raw["text_config"])} if raw.get("text_config") else plain
    )


def _read(method: str, settings: Raw, model_type: str) -> Quantization:
    match method:
        case "fp8" | "fbgemm_fp8":
            block = settings.get("weight_block_size")
            return Quantization("fp8", blocks=frozenset([(block[0], block[1])] if block else []))
        case "modelopt":
            algorithm = (settings.get("quantization") or settings)["quant_algo"]
            _require(method, "quant_algo", algorithm, None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
            return Quantization("fp8")
        case "awq":
            return _awq(settings)
        case "gptq":
            return _gptq(settings)
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "gguf" if "tensors" in settings:
            return Quantization("gguf", header=settings)
        case "mxfp4" if model_type == "gpt_oss":
            return Quantization("mxfp4")
    raise _unsupported(f"`{method}`")


def _awq(settings: Raw) -> Quantization:
    _require("awq", "bits", settings.get("bits", 4), 4)
    _require(
        "awq", "version", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm"
    )
    _require("awq", "zero_point", settings.get("zero_point", True), True)
    if settings.get("backend") == "llm-awq":
        raise _unsupported("`awq` and `backend: llm-awq`")
    return Quantization("awq", frozenset([4]), frozenset([(1, settings.get("group_size", 128))]))


def _gptq(settings: Raw) -> Quantization:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    layout = "marlin" if settings.get("is_marlin_format") else layout
    _require("gptq", "checkpoint_format", layout, "gptq", "gptq_v2")
    _require("gptq", "pack_dtype", settings.get("pack_dtype") or "int32", "int32")
    _require("gptq", "adapter", settings.get("adapter") or None, None)
    layers = [{**settings, **(own or {})} for own in (None, *(settings.get("dynamic") or {}).values())]
    for layer in layers:
        _require("gptq", "bits", layer["bits"], *INTEGER_BITS)
    return Quantization(
        "gptq" if layout == "gptq" else "gptq_v2",
        frozenset(layer["bits"] for layer in layers),
        frozenset((1, layer.get("group_size", 128)) for layer in layers),
        reordered=any(
            layer.get("desc_act") and not layer.get("static_groups") and layer.get("group_size") != -1
            for layer in layers
        ),
    )


def _compressed_tensors(settings: Raw) -> Quantization:
    method, bits, blocks, symmetric = "compressed-tensors", set(), set(), set()
    formats, orders = set(), set()
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require(method, "sparsity_config.format", sparsity, "dense")
    if settings.get("transform_config"):
        raise _unsupported(f"`{method}` and a `transform_config`")
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _require(
            method, "format", stored := group.get("format") or settings.get("format"), *_COMPRESSED_FORMATS
        )
        formats.add(stored)
        orders.add(weights.get("actorder"))
        allowed = (8,) if weights.get("type") == "float" else INTEGER_BITS
        _require(method, "num_bits", weights["num_bits"], *allowed)
        bits.add(weights["num_bits"])
        symmetric.add(weights.get("symmetric", True))
        if block := weights.get("block_structure"):
            blocks.add((block[0], block[1]))
        elif weights.get("group_size"):
            blocks.add((1, weights["group_size"]))
    return Quantization(
        "compressed-tensors",
        frozenset(bits),
        frozenset(blocks),
        needs_zero_points=symmetric == {False},
        may_stay_packed="pack-quantized" in formats,  # the others have a byte for each value
        reordered=bool(orders & {True, "group", "dynamic"}),
    )


def _require(method: str, key: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise _unsupported(f"`{method}` and `{key}: {value}`")


def _unsupported(how: str) -> JobError:
    return JobError(
        f"this checkpoint is quantized with {how}, which is not supported. Name the model's unquantized "
        "release, or one in FP8, AWQ, GPTQ, compressed-tensors or GGUF; docs/models.md has the details."
    )
