"""What a quantized model's matrices take in memory, worked out before they are fetched."""

from collections.abc import Iterator

from batchgen.engine.models.config import DecoderConfig
from batchgen.engine.models.quantized.settings import GGUF_PACKED, Quantization, common_group

# The matrices that the fused decoder multiplies as one, in the order of `layer_shapes`.
_STACKS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def packed_size(config: DecoderConfig, quantization: Quantization) -> tuple[int, int]:
    """How many weights stay packed, and their bytes, with two floats for each group at most."""
    found = list(_packed_matrices(config, quantization))
    return sum(count for count, _ in found), sum(count // 2 + count * 8 // group for count, group in found)


def _packed_matrices(config: DecoderConfig, quantization: Quantization) -> Iterator[tuple[int, int]]:
    """Each one's weights and group."""
    for number, layer in enumerate(config.layers):
        stacks = list(zip(_STACKS, config.layer_shapes, strict=True))
        for names, (outputs, inputs) in stacks[2 if layer.delta else 0 :]:
            if quantization.method == "gguf":
                places = (
                    quantization.header["tensors"].get(f"layers.{number}.{x}.weight", {}) for x in names
                )
                groups = [GGUF_PACKED.get(place.get("type", "")) for place in places]
            elif quantization.bits == {4}:
                sizes = [size if size > 0 else inputs for _, size in quantization.blocks] or [inputs]
                groups = [common_group(size, inputs) for size in sizes]
            else:
                return
            if all(groups):
                yield outputs * inputs, min(filter(None, groups))
