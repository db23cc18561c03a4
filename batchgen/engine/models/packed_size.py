"""What a quantized model's matrices take in memory, worked out before they are fetched."""

import math
from collections.abc import Iterator

from batchgen.engine.models.config import DecoderConfig
from batchgen.engine.models.quantized.settings import GGUF_PACKED, LEAST_GROUP, Quantization, common_group
from batchgen.engine.models.shard import Shard, mlp_units


def packed_size(config: DecoderConfig, quantization: Quantization, shards: int) -> tuple[int, int]:
    """How many weights stay packed, and their bytes, with two floats for each group at most."""
    found = list(_packed_matrices(config, quantization, shards))
    return sum(count for count, _ in found), sum(count // 2 + count * 8 // group for count, group in found)


def _packed_matrices(
    config: DecoderConfig, quantization: Quantization, shards: int
) -> Iterator[tuple[int, int]]:
    """Each one's weights and group."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    # Those that stay packed only together, their outputs and inputs, and the units that shards share out.
    mlp = [
        (("mlp.gate_proj", "mlp.up_proj"), 2 * inner, hidden, 1),
        (("mlp.down_proj",), hidden, inner, mlp_units(config)),
    ]
    attention = [
        (("self_attn.q_proj",), queries, hidden, 1),
        (("self_attn.k_proj",), keys, hidden, 1),
        (("self_attn.v_proj",), keys, hidden, 1),
        (("self_attn.o_proj",), hidden, queries, config.num_kv_heads),
    ]
    for number, layer in enumerate(config.layers):
        for names, outputs, inputs, units in mlp if layer.delta else attention + mlp:
            cuts = {Shard(rank, shards).share(units).stop * inputs // units for rank in range(shards)} - {
                inputs
            }
            groups = [
                x for name in names for x in _groups(quantization, f"layers.{number}.{name}.weight", inputs)
            ]
            group = math.gcd(*groups, *cuts)
            if all(groups) and group >= LEAST_GROUP and not (cuts and quantization.reordered):
                yield outputs * inputs, group


def _groups(quantization: Quantization, name: str, inputs: int) -> list[int]:
    """Those that a matrix may have, with 0 for one that does not stay packed."""
    if quantization.method == "gguf":
        return [GGUF_PACKED.get(quantization.header["tensors"].get(name, {}).get("type"), 0)]
    if quantization.bits != {4}:
        return [0]
    sizes = [size if size > 0 else inputs for _, size in quantization.blocks] or [inputs]
    return [common_group(size, inputs) or 0 for size in sizes]
