"""Why a model cannot run, and what would. All of these come before its weights are fetched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchgen.engine.models.config import ModelConfig
from batchgen.errors import JobError

# Settings of PEFT with which an adapter is more than a change to the weights.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def unsupported(kind: str, reason: str) -> JobError:
    return JobError(
        f"the architecture `{kind}` is not supported: {reason}. "
        "Llama, Qwen, Gemma, Mistral, Phi, SmolLM and gpt-oss models work; docs/models.md has the list."
    )


def needs_trust(kind: str) -> JobError:
    return JobError(
        f"this `{kind}` model needs Python code of its own to run. "
        "If you trust its publisher, set `model.trust_remote_code: true`, and pin `model.revision`."
    )


def refuse_non_generative(raw: Mapping[str, Any]) -> None:
    kind, text = raw["model_type"], raw.get("text_config") or raw
    if raw.get("is_encoder_decoder"):
        raise unsupported(kind, "it is an encoder-decoder model")
    if text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False:
        raise unsupported(kind, "this checkpoint attends in both directions, so it cannot write text")
    for name in raw.get("architectures") or ():
        if name.endswith(("Classification", "ForMaskedLM", "ForQuestionAnswering", "RewardModel")):
            raise unsupported(name, "it scores text and does not write any")


def refuse_unmergeable(settings: Mapping[str, Any]) -> None:
    advice = "Merge it with PEFT's `merge_and_unload`, and name the saved folder as the model."
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise JobError(f"the adapter is of the type {kind}, and only LoRA can be merged here. {advice}")
    used = [key for key in _UNMERGEABLE if settings.get(key)]
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        used.append(f"init_lora_weights: {settings['init_lora_weights']}")
    if used:
        raise JobError(f"the adapter uses `{used[0]}`, which cannot be merged here. {advice}")


@dataclass(frozen=True)
class Need:
    """The memory that a model's weights take."""

    weights: int
    bytes_each: int  # for those that do not stay packed
    packed: int = 0
    packed_bytes: int = 0
    besides: int = 0

    @property
    def total(self) -> int:
        return (self.weights - self.packed) * self.bytes_each + self.packed_bytes + self.besides


def too_big(
    config: ModelConfig, need: Need, free: int, place: str, *, fewest: int, shardable: bool
) -> JobError:
    """No setting brings a weight below `fewest` bytes."""
    room, usual = max(0, free - need.besides), (need.total - need.besides) / need.weights
    smaller = [
        setting
        for size, setting in ((2, "`model.dtype: bfloat16`"), (1, "`model.quantize: int8`"))
        if fewest <= size < usual and need.weights * size <= room
    ] + ["`engine.tensor_parallel` to spread it over more GPUs"] * shardable
    way_out = f"Set {smaller[0]}, or use" if smaller else "Use"
    amount = f"{need.total / 1e9:,.1f} GB"
    if config.quantization and not need.packed:
        amount += f" once they are unpacked from {config.quantization.method}"
    return JobError(
        f"the model's {need.weights / 1e9:.3g} billion weights need {amount}, "
        f"and {place} has {free / 1e9:,.1f} GB free. {way_out} a machine with more memory, or a model "
        f"of under {room / usual / 1e9:.3g} billion."
    )
