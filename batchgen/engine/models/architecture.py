"""Decides from config.json which path runs a model. For a fused family, this loads no torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from batchgen.engine.models.config import ModelConfig
from batchgen.engine.models.families import SMOLVLM, SMOLVLM_TEXT, decoder_config, vision_config, yarn_gain
from batchgen.engine.models.quantized.settings import read_quantization, without_quantization
from batchgen.engine.models.refusals import refuse_non_generative
from batchgen.errors import JobError

# Multimodal checkpoints whose text model is a fused family's, unchanged.
_WRAPPERS = {"gemma3": "gemma3_text", "mistral3": "mistral", "qwen3_5": "qwen3_5_text"}
_WRAPPERS |= dict.fromkeys(SMOLVLM, "llama")


def read_config(
    raw: Mapping[str, Any], folder: Path, *, trust_remote_code: bool = False, long_context: bool = False
) -> ModelConfig:
    if not isinstance(raw.get("model_type"), str):
        raise JobError(
            "the model's config.json has no `model_type`. Name a model in the transformers format."
        )
    try:
        quantization = read_quantization(raw)
        if quantization and not quantization.by_transformers:
            raw = without_quantization(raw)
        refuse_non_generative(raw)
        raw = _with_attention_factor(raw)
        raw = _with_long_factors(raw) if long_context else raw
        text = _text_side(raw)
        stored_dtype = text.get("dtype") or text.get("torch_dtype") or "float32"
        config = None if _has_own_class(raw) else decoder_config(text, stored_dtype)
        if config and (vision := vision_config(raw)):
            config = replace(
                config, vision=vision, num_parameters=config.num_parameters + vision.num_parameters
            )
    except KeyError as error:
        raise JobError(f"the model's config.json has no {error}.") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise JobError(f"the model's config.json has a value that makes no sense: {error}.") from error
    if config is not None:
        return replace(config, quantization=quantization)
    from batchgen.engine.models.bridge.survey import survey

    return replace(survey(raw, folder, stored_dtype, trust_remote_code), quantization=quantization)


def _text_side(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    if raw["model_type"] not in _WRAPPERS:
        return raw
    outer = {key: raw[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if raw.get(key)}
    defaults = SMOLVLM_TEXT if raw["model_type"] in SMOLVLM else {}
    return {"model_type": _WRAPPERS[raw["model_type"]], **defaults, **raw["text_config"], **outer}


def _has_own_class(raw: Mapping[str, Any]) -> bool:
    """Many repositories carry a copy of code that transformers has since taken in, under the same name."""
    own = (raw.get("auto_map") or {}).get("AutoModelForCausalLM", "").rpartition(".")[2]
    return bool(own) and own.lower() != f"{raw['model_type']}forcausallm"


def _with_attention_factor(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """`attn_factor` multiplies the gain that YaRN works out. transformers knows only of a whole gain."""
    if raw.get("text_config"):
        raw = {**raw, "text_config": _with_attention_factor(raw["text_config"])}
    for key in ("rope_scaling", "rope_parameters"):
        rope = raw.get(key) or {}
        is_yarn = rope.get("rope_type", rope.get("type")) == "yarn"
        if is_yarn and rope.get("attn_factor") and rope.get("attention_factor") is None:
            raw = {**raw, key: {**rope, "attention_factor": rope["attn_factor"] * yarn_gain(rope)}}
    return raw


def _with_long_factors(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """LongRoPE changes all of a text's angles once it outgrows a length, which cached keys cannot follow.

    So a job uses either the short factors, and stays within that length, or the long ones throughout.
    """
    for key in ("rope_scaling", "rope_parameters"):
        if "long_factor" in (rope := raw.get(key) or {}):
            return {**raw, key: {**rope, "short_factor": rope["long_factor"]}}
    return raw
