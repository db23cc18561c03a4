"""Finds out, without its weights, whether a model can run through transformers, and what it is like."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from batchgen.engine.models.config import DeltaConfig, ModelConfig
from batchgen.engine.models.families import FULL, RECURRENT, SLIDING, delta_config
from batchgen.engine.models.refusals import needs_trust, unsupported
from batchgen.errors import BatchgenError

CHUNKED = "chunked_attention"
DELTA_RULE_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


@dataclass(frozen=True)
class BridgeConfig(ModelConfig):
    """A model that runs through transformers."""

    factory: Any = field(repr=False)  # the Auto class that builds it
    settings: Any = field(repr=False)  # its config, as transformers has it
    remote_code: bool
    delta: DeltaConfig | None


def survey(raw: Mapping[str, Any], folder: Path, stored_dtype: str, trust_remote_code: bool) -> BridgeConfig:
    kind = raw["model_type"]
    factory, remote = auto_class(raw)
    if remote and not trust_remote_code:
        raise needs_trust(kind)
    with contained(kind):
        if remote:
            config_class = type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True))
        else:
            config_class = transformers.CONFIG_MAPPING[kind]
        settings = config_class.from_dict(copy.deepcopy(dict(raw)), name_or_path=str(folder))
        empty = skeleton(factory, settings, remote)
        text = empty.config.get_text_config(decoder=True)
        delta = delta_config(text.to_dict()) if text.model_type in DELTA_RULE_TYPES else None
        if problem := _problem(empty, text, own_recurrence=delta is not None):
            raise unsupported(kind, problem)
        head = empty.get_output_embeddings()
        parameters = {*empty.get_decoder().parameters(), *head.parameters()}
        return BridgeConfig(
            model_type=kind,
            vocab_size=head.out_features,
            context_length=_context_length(text),
            num_parameters=sum(parameter.numel() for parameter in parameters),
            stored_dtype=stored_dtype,
            factory=factory,
            settings=settings,
            remote_code=remote,
            delta=delta,
        )


def skeleton(factory: Any, settings: Any, remote_code: bool) -> Any:
    """The model with no memory behind its tensors."""
    with torch.device("meta"):
        return factory.from_config(
            copy.deepcopy(settings), dtype=torch.float32, trust_remote_code=remote_code
        )


@contextmanager
def contained(kind: str) -> Iterator[None]:
    """Keeps transformers' logs and progress bars off the terminal, and turns its failures into refusals."""
    logs = transformers.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        logs.disable_progress_bar()
    try:
        yield
    except (BatchgenError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code may raise anything
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise unsupported(kind, f"transformers failed on it with {type(error).__name__}: {cause}") from error
    finally:
        logs.set_verbosity(level)
        if bars:
            with warnings.catch_warnings(action="ignore"):
                logs.enable_progress_bar()


def auto_class(raw: Mapping[str, Any]) -> tuple[Any, bool]:
    """The Auto class, and whether it needs the model's own code because transformers lacks that class."""
    kind, causal = raw["model_type"], modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    own_class = (raw.get("auto_map") or {}).get("AutoModelForCausalLM")
    if own_class and own_class.rpartition(".")[2] != causal.get(kind):
        return transformers.AutoModelForCausalLM, True
    if kind in causal:
        return transformers.AutoModelForCausalLM, False
    if kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText, False
    if kind in transformers.CONFIG_MAPPING:
        raise unsupported(kind, "it is not a causal language model")
    raise unsupported(
        kind, f"transformers {transformers.__version__} does not know it, though a newer one may"
    )


def _problem(empty: Any, text: Any, *, own_recurrence: bool) -> str | None:
    kinds = set(getattr(text, "layer_types", None) or ()) - {FULL, SLIDING, CHUNKED}
    if own_recurrence:
        return None if kinds <= {RECURRENT} else f"its `{min(kinds - {RECURRENT})}` layers cannot be paged"
    if kinds:
        return f"its `{min(kinds)}` layers cannot be paged"
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in empty.get_decoder().modules())
    if convolves:
        return "it has recurrent layers, whose state cannot be paged"
    if not empty.is_backend_compatible():
        return "its code does not accept an outside attention function"
    if not isinstance(empty.get_output_embeddings(), torch.nn.Linear):
        return "its output head is not one matrix"
    return None


def _context_length(text: Any) -> int:
    """Stops short of where a model's arithmetic would depend on the other rows of its batch."""
    limits = [getattr(text, "max_position_embeddings", None) or 2048]
    if CHUNKED in (getattr(text, "layer_types", None) or ()):
        limits.append(text.attention_chunk_size - 1)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("short_factor") != rope.get("long_factor") or "long_mscale" in rope:
        limits.append(rope["original_max_position_embeddings"])
    return int(min(limits))
