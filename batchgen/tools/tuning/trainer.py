"""A model with a LoRA adapter, and the optimiser that trains it."""

import logging
import pickle
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners import lora
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from batchgen.engine.gpu.device import choose_device, default_dtype, free_on
from batchgen.engine.kernels.builds import WITH_BF16
from batchgen.engine.loader import use_threads
from batchgen.engine.models.bridge.loading import called_by
from batchgen.engine.models.bridge.matrices import is_matrix
from batchgen.engine.models.bridge.survey import auto_class, contained
from batchgen.engine.models.config import DecoderConfig, ModelConfig
from batchgen.engine.models.refusals import refuse_unmergeable
from batchgen.engine.settings import EngineSettings
from batchgen.errors import BatchgenError, JobError
from batchgen.io.disk import replacing, writing
from batchgen.model.language_model import LanguageModel
from batchgen.tools.tuning.packing import PACKED_ATTENTION, Pack, within
from batchgen.tools.tuning.recipe import LORA_ALPHA, Recipe
from batchgen.tools.tuning.sequences import TrainingSequence

log = logging.getLogger(__name__)

_PACK_TOKENS = 2048  # a larger step adds up the gradients of several packs
_KEPT_ACTIVATIONS = 40  # for the backward pass, by token and layer, in multiples of the model's width


class Trainer:
    """`longest` is the most tokens that any sequence has."""

    def __init__(self, model: LanguageModel, settings: EngineSettings, recipe: Recipe, longest: int) -> None:
        use_threads(settings)
        self.steps_done = 0
        self._recipe = recipe
        self._device = choose_device(settings, quantized=False)
        self._dtype = _dtype(settings, self._device)
        self._packs = _can_pack(model.config, longest)
        base = _load(model, self._dtype, self._device)
        shape = base.config.get_text_config(decoder=True)
        self._width = shape.hidden_size
        self._module = _with_adapter(base, model, recipe)
        if self._packs:
            base.set_attn_implementation(PACKED_ATTENTION)
        per_token = _KEPT_ACTIVATIONS * self._width * shape.num_hidden_layers * self._dtype.itemsize
        if per_token * (longest + _PACK_TOKENS * self._packs) > free_on(self._device):
            _recompute_activations(base)
        self._trained = {name: each for name, each in self._module.named_parameters() if each.requires_grad}
        self._optimiser = torch.optim.AdamW(self._trained.values(), weight_decay=0.0, fused=True)

    def step(self, sequences: Sequence[TrainingSequence]) -> float:
        """Returns the mean loss of a choice."""
        count, total = sum(len(each.targets) for each in sequences), 0.0
        try:
            for group in within(sequences, _PACK_TOKENS if self._packs else 0):
                loss = self.losses(group).sum() / count
                loss.backward()
                total += loss.item()
        except torch.OutOfMemoryError as error:
            raise BatchgenError(
                f"Training ran out of memory on {self._device}. Use a smaller model, or shorter prompts."
            ) from error
        if not torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0, foreach=True).isfinite():
            raise JobError("Training has diverged: its gradients are not finite. Lower the learning rate.")
        self._optimiser.param_groups[0]["lr"] = self._recipe.rate_at(self.steps_done, self._width)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.steps_done += 1
        return total

    def losses(self, sequences: Sequence[TrainingSequence]) -> Tensor:
        """For each target, minus the logarithm of its probability among the tokens that are allowed."""
        pack, is_narrow = Pack.of(sequences, self._device), self._dtype != torch.float32
        packed = {"position_ids": pack.positions, "pack": pack} if self._packs else {}
        with torch.autocast(self._device.type, self._dtype) if is_narrow else nullcontext():
            logits = self._module(pack.tokens, logits_to_keep=pack.choosing, use_cache=False, **packed).logits
        if logits.shape[1] != len(pack.choosing):  # a model's own code may give them all
            logits = logits[:, pack.choosing]
        scores = logits[0].float().where(pack.allowed[:, : logits.shape[-1]], -torch.inf)
        return torch.nn.functional.cross_entropy(scores, pack.chosen, reduction="none")

    def save_checkpoint(self, path: Path) -> None:
        state = {
            "steps": self.steps_done,
            "weights": self._trained,
            "optimiser": self._optimiser.state_dict(),
        }
        with writing(path), replacing(path) as draft, draft.open("wb") as file:
            torch.save(state, file)

    def load_checkpoint(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            log.warning("The checkpoint %s is damaged, so training starts over.", path)
            return
        self._module.load_state_dict(state["weights"], strict=False)
        self._optimiser.load_state_dict(state["optimiser"])
        self.steps_done = state["steps"]

    def save_adapter(self, folder: Path) -> None:
        self._module.save_pretrained(str(folder), save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # a model card with nothing filled in


def _dtype(settings: EngineSettings, device: torch.device) -> torch.dtype:
    """Of the frozen weights and the products. float16 has too small a range for gradients."""
    if device.type == "cpu":
        return torch.bfloat16 if settings.native_build() in WITH_BF16 else torch.float32
    return torch.bfloat16 if default_dtype(device) == torch.bfloat16 else torch.float32


def _can_pack(config: ModelConfig, longest: int) -> bool:
    """Whether tokens meet only in plain attention. Other models take one sequence at a time."""
    if not isinstance(config, DecoderConfig) or config.attention_softcap:
        return False
    return all(not layer.delta and (layer.window or longest) >= longest for layer in config.layers)


def _load(model: LanguageModel, dtype: torch.dtype, device: torch.device) -> Any:
    if (needed := model.config.num_parameters * dtype.itemsize) > (free := free_on(device)):
        raise JobError(
            f"training needs over {needed / 1e9:,.1f} GB for the model's weights, and {device} has "
            f"{free / 1e9:,.1f} GB free. Use a smaller model, or a machine with more memory."
        )
    model.checkpoint.weight_files()
    factory, is_remote = auto_class(raw := model.checkpoint.json("config.json"))
    trusted = is_remote and model.trust_remote_code
    # Only the plain attention of transformers caps its scores.
    options = {"attn_implementation": "eager"} if raw.get("attn_logit_softcapping") else {}
    with contained(model.config.model_type), model.unchanged():
        module = factory.from_pretrained(
            model.checkpoint.folder, dtype=dtype, trust_remote_code=trusted, use_safetensors=True, **options
        )
    return module.to(device).eval()  # with no dropout, a step depends on nothing but its sequences


def _with_adapter(base: Any, model: LanguageModel, recipe: Recipe) -> Any:
    """On every matrix that text passes through, except the output head."""
    with torch.no_grad():
        called = called_by(lambda: base(torch.tensor([[model.start_token] * 2], device=base.device)), base)
    head = base.get_output_embeddings()
    matrices = {n: part for n, part in base.named_modules() if n in called and is_matrix(part)}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=LORA_ALPHA,
        target_modules=[name for name, part in matrices.items() if part is not head],
        fan_in_fan_out=not all(isinstance(part, torch.nn.Linear) for part in matrices.values()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed % 2**63)
        try:
            module = peft.get_peft_model(base, config, revision=model.checkpoint.commit)
        except ValueError as error:
            raise JobError(f"PEFT cannot adapt a `{model.config.model_type}` model: {error}") from error
    saved: Any = module.peft_config["default"]
    saved.base_model_name_or_path = model.checkpoint.name
    saved.target_modules = sorted(saved.target_modules)  # a set would be written in any order
    refuse_unmergeable(saved.to_dict())
    for part in module.modules():
        if type(part) is lora.Linear:
            vars(part)["forward"] = partial(_adapted_product, part)
    return module


def _recompute_activations(base: Any) -> None:
    """Keeps only each layer's input for the backward pass, which takes about half as long again."""
    for part in base.modules():
        if isinstance(part, GradientCheckpointingLayer):
            vars(part)["forward"] = partial(checkpoint, part.forward, use_reentrant=False)


def _adapted_product(layer: Any, inputs: Tensor) -> Tensor:
    """What PEFT's layer gives, without its passes over the inputs and the result to cast, scale and add."""
    rows = inputs.flatten(0, -2)
    result: Tensor = layer.base_layer(rows)
    low = layer.lora_A["default"](rows) * layer.scaling["default"]
    result.addmm_(low, layer.lora_B["default"].weight.to(result.dtype).T)
    return result.view(*inputs.shape[:-1], -1)
