"""A tiny random model of each family, built and saved by transformers."""

import copy
import json
from dataclasses import dataclass, field

import torch

from tests.support.models import CHATML, tokenizer_json

VOCABULARY, WINDOW = 400, 24
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
GEMMA3 = MIXED | {
    "head_dim": 16,
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 5.0,
}
LONGROPE = {
    "hidden_size": 64,
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
        "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 12.0],
    },
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e3, **settings}}


@dataclass(frozen=True)
class Specimen:
    model_type: str
    fused: bool
    settings: dict = field(default_factory=dict)
    multimodal: dict | None = None  # the rest of the config, around the text model's


ZOO = {
    "llama2": Specimen("llama", True, {"num_key_value_heads": 4}),
    "llama3": Specimen(
        "llama",
        True,
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        )
        | {"tie_word_embeddings": True},
    ),
    "llama-biases": Specimen(
        "llama", True, rope("linear", factor=2.0) | {"attention_bias": True, "mlp_bias": True}
    ),
    "mistral": Specimen("mistral", True, {"sliding_window": WINDOW, "head_dim": 20}),
    "ministral": Specimen("ministral", True, MIXED | {"head_dim": 12}),
    "mistral3": Specimen(
        "mistral3", True, {"model_type": "mistral"}, {"vision_config": SIGLIP | {"head_dim": 8}}
    ),
    "ministral3": Specimen(
        "mistral3",
        True,
        {"model_type": "ministral3", "head_dim": 16}
        | rope("yarn", factor=16.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.5),
        {"vision_config": SIGLIP | {"head_dim": 8}},
    ),
    "qwen2": Specimen(
        "qwen2", True, {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    ),
    "qwen3": Specimen(
        "qwen3", True, rope("yarn", factor=4.0, original_max_position_embeddings=256) | {"head_dim": 32}
    ),
    "smollm3": Specimen("smollm3", True, {"no_rope_layer_interval": 2}),
    "phi3": Specimen("phi3", True, {"sliding_window": WINDOW}),
    "phi4-mini": Specimen("phi3", True, LONGROPE | {"tie_word_embeddings": True}),
    "gemma2": Specimen(
        "gemma2",
        True,
        {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": WINDOW}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3-text": Specimen("gemma3_text", True, GEMMA3),
    "gemma3": Specimen("gemma3", True, GEMMA3, {"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
    "qwen3.5-text": Specimen("qwen3_5_text", True, DELTA | MROPE | {"attention_bias": True}),
    "qwen3.5": Specimen("qwen3_5", True, DELTA | MROPE, {"vision_config": QWEN_VISION}),
    "qwen3.5-moe": Specimen(
        "qwen3_5_moe",
        False,
        DELTA | MROPE | EXPERTS | {"shared_expert_intermediate_size": 32},
        {"vision_config": QWEN_VISION},
    ),
    "qwen3-next": Specimen("qwen3_next", False, DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "qwen3-moe": Specimen("qwen3_moe", False, EXPERTS),
    "qwen2-moe": Specimen(
        "qwen2_moe",
        False,
        EXPERTS | MIXED | {"use_sliding_window": True, "shared_expert_intermediate_size": 32},
    ),
    "mixtral": Specimen("mixtral", False, {"num_local_experts": 4, "sliding_window": WINDOW}),
    "gpt-oss": Specimen(
        "gpt_oss",
        False,
        MIXED
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "head_dim": 16,
            "hidden_size": 64,
            "intermediate_size": 32,
        },
    ),
    "gemma4-text": Specimen("gemma4_text", False, GEMMA4),
    "gemma4": Specimen(
        "gemma4", False, GEMMA4, {"vision_config": SIGLIP | {"num_key_value_heads": 2, "head_dim": 8}}
    ),
    "qwen3-vl": Specimen(
        "qwen3_vl",
        False,
        {"head_dim": 16} | rope("default", mrope_section=[4, 2, 2]),
        {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    ),
    "gpt2": Specimen("gpt2", False, {"scale_attn_by_inverse_layer_idx": True}),
    "phi2": Specimen("phi", False),
    "granite": Specimen("granite", False, {"logits_scaling": 0.5, "attention_multiplier": 0.2}),
    "olmo3": Specimen("olmo3", False, MIXED),
    "deepseek-v3": Specimen(
        "deepseek_v3",
        False,
        {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 1}
        | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "n_group": 1, "topk_group": 1}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
}


def build(specimen):
    """In float32, with values that bf16 holds exactly, and large enough for every feature to matter."""
    import transformers

    settings, factory = copy.deepcopy(SHAPE | specimen.settings), transformers.AutoModelForCausalLM
    if specimen.multimodal:
        settings = {"text_config": settings, **copy.deepcopy(specimen.multimodal)}
        factory = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(specimen.model_type, **settings)
    model = factory.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                weight.normal_(-1.5, 1)  # so that a state lasts for tens of tokens
            elif weight.dim() == 1 or name.endswith("bias"):
                weight.add_(torch.randn_like(weight) * (1 if name.endswith("sinks") else 0.2))
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
            weight.copy_(weight.bfloat16())
    return model.eval()


def save(model, folder, **options):
    """In bf16, as real checkpoints are."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder, **options)
    (folder / "tokenizer.json").write_text(tokenizer_json())
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
