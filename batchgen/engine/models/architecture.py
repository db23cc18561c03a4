"""Decides from config.json which path runs a model, or refuses it before any weights are fetched."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchgen.engine.models.config import ModelConfig
from batchgen.engine.models.families import decoder_config
from batchgen.errors import JobError


def read_config(
    raw: Mapping[str, Any], folder: Path, *, trust_remote_code: bool = False, long_context: bool = False
) -> ModelConfig:
    if raw.get("quantization_config"):
        raise JobError("quantized checkpoints are not supported. Use the model's unquantized release.")
    try:
        config = decoder_config(raw, raw.get("dtype") or raw.get("torch_dtype") or "float32")
    except KeyError as error:
        raise JobError(f"the model's config.json has no {error}.") from error
    if config is None:
        raise JobError(f"the architecture `{raw.get('model_type')}` is not supported.")
    return config
