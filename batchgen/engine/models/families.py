"""The families that the fused decoder runs, and how each one's config.json is read. Loads no torch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from batchgen.engine.models.config import DecoderConfig, DeltaConfig, LayerConfig, VisionConfig

Raw = Mapping[str, Any]

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def _never(raw: Raw, layer: int) -> bool:
    return False


def _always(raw: Raw, layer: int) -> bool:
    return True


def _upper_layers(raw: Raw, layer: int) -> bool:
    return bool(raw.get("use_sliding_window") and layer >= raw.get("max_window_layers", 28))


def _all_but_every_nth(raw: Raw, layer: int) -> bool:
    return bool((layer + 1) % raw["sliding_window_pattern"])


def _qwen3_5_recurs(raw: Raw, layer: int) -> bool:
    return bool((layer + 1) % raw.get("full_attention_interval", 4))


def _smollm3_rotates(raw: Raw, layer: int) -> bool:
    listed = raw.get("no_rope_layers")  # despite its name, 1 stands for a layer that rotates
    return bool(listed[layer] if listed else (layer + 1) % raw.get("no_rope_layer_interval", 4))


def _smollm3_slides(raw: Raw, layer: int) -> bool:
    return bool(raw.get("use_sliding_window")) and not _smollm3_rotates(raw, layer)


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama."""

    defaults: Raw = field(default_factory=dict)  # for the keys that a config.json may leave out
    slides: Callable[[Raw, int], bool] = _never  # unless config.json lists `layer_types`
    recurs: Callable[[Raw, int], bool] = _never  # the same
    rotates: Callable[[Raw, int], bool] = _always
    head_norms: bool = False
    gated_attention: bool = False
    output_norms: bool = False
    norm_offset: float = 0.0
    scaled_embeddings: bool = False
    growing_queries: bool = False


_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "hidden_act": "silu"}
_MISTRAL = {"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8}
_MINISTRAL3 = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}
_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096}
_QWEN3_5 = {"max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25}
_SMOLLM3 = {"max_position_embeddings": 32_768, "rope_theta": 2e6, "tie_word_embeddings": True}
_GEMMA = {
    "vocab_size": 256_000,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "max_position_embeddings": 8192,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10_000.0,
}
_gemma = Family(slides=_all_but_every_nth, output_norms=True, norm_offset=1.0, scaled_embeddings=True)

SMOLVLM = ("idefics3", "smolvlm")
# Their config.json leaves out whatever equals the defaults of transformers.
SMOLVLM_TEXT = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_SMOLVLM_TOWER: dict[str, Any] = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}

FAMILIES = {
    "llama": Family(),
    "mistral": Family(_MISTRAL, slides=_always),
    "ministral": Family(_MISTRAL, slides=_always),
    "ministral3": Family(_MINISTRAL3, slides=_always, growing_queries=True),
    "qwen2": Family(_QWEN, slides=_upper_layers),
    "qwen3": Family(_QWEN | {"head_dim": 128}, slides=_upper_layers, head_norms=True),
    "qwen3_5_text": Family(
        _QWEN3_5, recurs=_qwen3_5_recurs, head_norms=True, gated_attention=True, norm_offset=1.0
    ),
    "smollm3": Family(_SMOLLM3, slides=_smollm3_slides, rotates=_smollm3_rotates),
    "phi3": Family({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}, slides=_always),
    "gemma2": replace(_gemma, defaults=_GEMMA2),
    "gemma3_text": replace(_gemma, defaults=_GEMMA3, head_norms=True),
}


def decoder_config(given: Raw, stored_dtype: str) -> DecoderConfig | None:
    """None for a model that has anything which the fused decoder lacks."""
    family = FAMILIES.get(given["model_type"])
    if family is None:
        return None
    raw: Raw = {**_LLAMA, **family.defaults, **given}
    hidden, heads = raw["hidden_size"], raw["num_attention_heads"]
    head_dim = raw.get("head_dim") or hidden // heads
    kinds = raw.get("layer_types") or [
        RECURRENT if family.recurs(raw, layer) else SLIDING if family.slides(raw, layer) else FULL
        for layer in range(raw["num_hidden_layers"])
    ]
    ropes = {kind: _rope(raw, kind, head_dim) for kind in {*kinds} - {RECURRENT}}
    activation = ACTIVATIONS.get(raw["hidden_activation" if family.scaled_embeddings else "hidden_act"])
    if (
        activation is None
        or not set(kinds) <= {FULL, SLIDING, RECURRENT}
        or (family.growing_queries and "llama_4_scaling_beta" not in ropes[kinds[0]])
        or any(rope["rope_type"] not in ROPE_TYPES for rope in ropes.values())
    ):
        return None
    layers = [
        LayerConfig(
            delta=delta_config(raw) if kinds[layer] == RECURRENT else None,
            window=raw.get("sliding_window") if kinds[layer] == SLIDING else None,
            rope=kinds[layer] if kinds[layer] in ropes and family.rotates(raw, layer) else None,
        )
        for layer in range(raw["num_hidden_layers"])
    ]
    config = DecoderConfig(
        model_type=raw["model_type"],
        vocab_size=raw["vocab_size"],
        context_length=min(_reach(rope, raw["max_position_embeddings"]) for rope in ropes.values()),
        num_parameters=0,
        stored_dtype=stored_dtype,
        hidden_size=hidden,
        intermediate_size=raw["intermediate_size"],
        num_heads=heads,
        num_kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        layers=tuple(layers),
        ropes=ropes,
        norm_epsilon=raw["rms_norm_eps"],
        norm_offset=family.norm_offset,
        output_norms=family.output_norms,
        head_norms=family.head_norms,
        gated_attention=family.gated_attention,
        activation=activation,
        embedding_scale=hidden**0.5 if family.scaled_embeddings else 1.0,
        attention_scale=raw.get("query_pre_attn_scalar", head_dim) ** -0.5,
        query_growth=_query_growth(ropes[kinds[0]]) if family.growing_queries else None,
        attention_softcap=raw.get("attn_logit_softcapping"),
        logit_softcap=raw.get("final_logit_softcapping"),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
    )
    if heads % config.num_kv_heads or any(size % 2 for size in (hidden, config.intermediate_size, head_dim)):
        raise ValueError("sizes must be even, and the heads a multiple of the key-value heads")
    return replace(config, num_parameters=_count_parameters(config))


def delta_config(raw: Raw) -> DeltaConfig:
    return DeltaConfig(
        hidden_size=raw["hidden_size"],
        key_heads=raw["linear_num_key_heads"],
        value_heads=raw["linear_num_value_heads"],
        key_dim=raw["linear_key_head_dim"],
        value_dim=raw["linear_value_head_dim"],
        taps=raw["linear_conv_kernel_dim"],
        norm_epsilon=raw["rms_norm_eps"],
    )


def vision_config(given: Raw) -> VisionConfig | None:
    """From the whole config.json. None unless it has SmolVLM's tower."""
    raw = _SMOLVLM_TOWER | (given.get("vision_config") or {}) if given["model_type"] in SMOLVLM else None
    if raw is None or ACTIVATIONS.get(raw["hidden_act"]) != "gelu_tanh":
        return None
    config = VisionConfig(
        hidden_size=raw["hidden_size"],
        intermediate_size=raw["intermediate_size"],
        num_layers=raw["num_hidden_layers"],
        num_heads=raw["num_attention_heads"],
        tile_edge=raw["image_size"],
        patch_size=raw["patch_size"],
        merge=given.get("scale_factor", 2),
        norm_epsilon=raw["layer_norm_eps"],
    )
    return None if config.tile_edge % (config.patch_size * config.merge) else config


def _count_parameters(config: DecoderConfig) -> int:
    qkv, out, gate_up, down = (outputs * inputs for outputs, inputs in config.layer_shapes)
    attention = qkv + out * (2 if config.gated_attention else 1)
    mixers = sum(layer.delta.num_parameters if layer.delta else attention for layer in config.layers)
    embeddings = config.vocab_size * config.hidden_size * (1 if config.tied_embeddings else 2)
    return embeddings + mixers + config.num_layers * (gate_up + down)


def _rope(raw: Raw, kind: str, head_dim: int) -> dict[str, Any]:
    """The settings for one kind of layer, from any of the layouts that config.json has had."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    own_base = raw.get("rope_local_base_freq") if kind == SLIDING else None
    rope = {"rope_theta": own_base or raw["rope_theta"]}
    if FULL in given or SLIDING in given:
        rope |= given.get(kind) or {}
    elif not own_base:
        rope |= given
    rope.setdefault("rope_type", rope.get("type", "default"))
    if "long_factor" in rope:  # Phi-3 has also called it `su` and `yarn`
        rope["rope_type"] = "longrope"
    share = rope.get("partial_rotary_factor") or raw.get("partial_rotary_factor") or 1.0
    rope["dim"] = int(head_dim * share)
    longest = raw["max_position_embeddings"]
    original = raw.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    rope["original_max_position_embeddings"] = original or longest
    rope["factor"] = rope.get("factor") or longest / (original or longest)
    return rope


def _query_growth(rope: Raw) -> tuple[int, float]:
    return rope["original_max_position_embeddings"], rope["llama_4_scaling_beta"]


def yarn_gain(rope: Raw) -> float:
    stretch = math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + 0.1 * rope["mscale"] * stretch) / (1 + 0.1 * rope["mscale_all_dim"] * stretch))
    return 1 + 0.1 * stretch


def _reach(rope: Raw, longest: int) -> int:
    """How many positions a rotary scheme serves with one set of angles."""
    if rope["rope_type"] == "yarn":
        return max(longest, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]:
        return int(rope["original_max_position_embeddings"])
    return longest
