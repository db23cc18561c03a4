"""Writes a Llama folder as a GGUF file, for llama.cpp."""

import json

import gguf
from safetensors.torch import load_file


def write_gguf(folder, path):
    """For a model with a byte-level BPE tokenizer, as the tiny one and SmolLM2 have."""
    config, settings, tokenizer = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer_config", "tokenizer")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    spellings = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    controls, numbers = {each["id"] for each in tokenizer["added_tokens"]}, range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([spellings.get(number, f"<unused{number}>") for number in numbers])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in controls else gguf.TokenType.NORMAL for n in numbers]
    )
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and not halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        values, name = tensor.float().numpy(), names.get_name(name, try_suffixes=[".weight"])
        if values.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
