"""Writes a model's folder as a GGUF file, through the `gguf` package, in llama.cpp's layout."""

import json
import re
import tempfile
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from tests.support.models import write_model

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}


def write_small_gguf(file, change=None):
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(write_model(Path(folder)), file, Type.Q8_0, change)


def write_gguf(folder, file, kind, change=None, words="gpt-2", others=None):
    """`change` is given the writer last. `others` has the modules of another type than `kind`."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(file, architecture)
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config, words)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    for name, tensor in _stacked_experts(load_file(folder / "model.safetensors")).items():
        tensor = tensor.float()
        heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor + 1
        own = (others or {}).get(name.split(".")[-2], kind) if tensor.dim() > 1 else Type.F32
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), gguf.quantize(tensor.numpy(), own), raw_dtype=own
        )
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _add_shape(writer, config):
    rope = config.get("rope_parameters") or config
    rope = rope.get("full_attention", rope)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.get("sliding_window"):
        writer.add_sliding_window(config["sliding_window"])
    if "moe_intermediate_size" in config:
        writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def _add_tokenizer(writer, folder, config, words):
    definition = json.loads((folder / "tokenizer.json").read_text())
    known, controls = definition["model"]["vocab"], {token["content"] for token in definition["added_tokens"]}
    tokens = sorted(known, key=known.get)
    kinds = [gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens]
    padding = range(len(tokens), config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(words)
    writer.add_token_list(tokens + [f"[PAD{number}]" for number in padding])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in definition["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def _stacked_experts(tensors):
    stacks = {}
    for name in sorted(tensors):
        if (stack := re.sub(r"experts\.\d\.", "experts.", name)) != name:
            stacks.setdefault(stack, []).append(tensors.pop(name))
    return tensors | {name: torch.stack(each) for name, each in stacks.items()}
