"""Writes the config.json that a GGUF file's header stands for. Loads no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gguf
import numpy as np

from batchgen.errors import JobError

Raw = Mapping[str, Any]

_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "rope_freqs": "rope_divisors",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_EXPERTS = {"ffn_gate_inp": "mlp.gate"} | {
    f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SCALING_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attn_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "finetuned": "finetuned",
}
_GEMMA3_27B_LAYERS = 62


@dataclass(frozen=True)
class _Architecture:
    model_type: str
    modules: Mapping[str, str] = field(default_factory=dict)
    settings: Raw = field(default_factory=dict)  # what llama.cpp assumes, and so the file does not say
    paired: bool = False  # the two rows that rotate together are neighbours, and not half a head apart
    norm_offset: int = 0  # already added to the weights of each norm


_ARCHITECTURES = {
    "llama": _Architecture("llama", paired=True),
    "qwen2": _Architecture("qwen2"),
    "qwen3": _Architecture("qwen3"),
    "qwen3moe": _Architecture("qwen3_moe", _EXPERTS, {"norm_topk_prob": True}),
    "gemma3": _Architecture("gemma3_text", _GEMMA_NORMS, norm_offset=1),
}


def unsupported_gguf(reason: str) -> JobError:
    return JobError(
        f"this GGUF file is not supported: {reason}. Name a release of the model with safetensors weights."
    )


def gguf_config(metadata: Raw, tensors: Sequence[gguf.ReaderTensor]) -> dict[str, Any]:
    """Its `quantization_config` says where each tensor is, so that the header is not read again."""
    if metadata.get("split.count", 1) > 1:
        raise JobError("this GGUF file is one part of several. Join them with `llama-gguf-split --merge`.")
    name = metadata["general.architecture"]
    if (architecture := _ARCHITECTURES.get(name)) is None:
        raise unsupported_gguf(f"its architecture is `{name}`, and not one of {', '.join(_ARCHITECTURES)}")
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
    if own.get("attention.causal") is False or own.get("pooling_type"):
        raise unsupported_gguf("it embeds text and does not write any")
    places = dict(place for tensor in tensors for place in _places(tensor, architecture))
    config = {ours: own[theirs] for theirs, ours in _KEYS.items() if theirs in own}
    config.setdefault("num_key_value_heads", own["attention.head_count"])
    usual_head_dim = own["embedding_length"] // own["attention.head_count"]
    head_dim = config.setdefault("head_dim", usual_head_dim)
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise unsupported_gguf("only part of each head rotates")
    if name == "gemma3":
        config["query_pre_attn_scalar"] = (
            usual_head_dim if own["block_count"] == _GEMMA3_27B_LAYERS else head_dim
        )
    ends = [metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    return {
        **config,
        **architecture.settings,
        **_rope_scaling(own),
        "model_type": architecture.model_type,
        "vocab_size": places["embed_tokens.weight"]["shape"][0],
        "tie_word_embeddings": "lm_head.weight" not in places,
        "eos_token_id": [token for token in ends if token is not None],
        "quantization_config": {
            "quant_method": "gguf",
            "paired_head_dim": head_dim if architecture.paired else None,
            "norm_offset": architecture.norm_offset,
            "tensors": places,
        },
    }


def _rope_scaling(own: Raw) -> Raw:
    prefix = "rope.scaling."
    given = {key.removeprefix(prefix): value for key, value in own.items() if key.startswith(prefix)}
    if not given.get("factor") or given.setdefault("type", "linear") == "none":
        return {}
    if given["type"] not in ("linear", "yarn") or given.keys() - _SCALING_KEYS:
        raise unsupported_gguf(f"its positions are scaled by {given}")
    return {"rope_scaling": {_SCALING_KEYS[key]: value for key, value in given.items()}}


def _places(tensor: gguf.ReaderTensor, architecture: _Architecture) -> Iterator[tuple[str, dict[str, Any]]]:
    """One for a tensor, or one for each of a stack of experts."""
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", tensor.name)
    module = {**_MODULES, **architecture.modules}.get(found[2]) if found else None
    if not found or not module:
        raise unsupported_gguf(f"it has the tensor `{tensor.name}`")
    kind, shape = tensor.tensor_type, tensor.shape.tolist()[::-1]
    try:
        gguf.dequantize(np.zeros((1, 4 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise unsupported_gguf(f"`{tensor.name}` is of the type {kind.name}") from None
    name = f"layers.{found[1]}.{module}.{found[3]}" if found[1] else f"{module}.{found[3]}"
    count = shape.pop(0) if "*" in name else 1
    size = int(tensor.n_bytes) // count
    for number in range(count):
        place = {
            "type": kind.name,
            "shape": shape,
            "offset": tensor.data_offset + number * size,
            "bytes": size,
        }
        yield name.replace("*", str(number)), place
