"""Loads a model with transformers, and moves its matrices onto batchgen's kernels one at a time."""

import copy
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import Mxfp4Config

from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.kernels.mixture import GroupingKernels
from batchgen.engine.models.adapter import Adapter
from batchgen.engine.models.bridge.attention import IMPLEMENTATION
from batchgen.engine.models.bridge.matrices import Experts, KernelLinear, is_experts, is_matrix
from batchgen.engine.models.bridge.survey import BridgeConfig, skeleton
from batchgen.engine.models.tensors import TensorReader, short_name
from batchgen.errors import JobError


@dataclass(frozen=True)
class _Unread:
    """Stands in a state dict, whose values transformers reads by slicing them."""

    tensors: TensorReader
    name: str

    def __getitem__(self, part: Any) -> Tensor:
        return self.tensors.read(self.name)[part]


def load_module(config: BridgeConfig, folder: Path, tensors: TensorReader, dtype: torch.dtype) -> Any:
    settings, factory = copy.deepcopy(config.settings), config.factory
    options: dict[str, Any] = {}
    if config.quantization and config.quantization.by_transformers:
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    elif config.quantization:
        empty = skeleton(factory, settings, config.remote_code)
        settings, factory = empty.config, type(empty)  # which may be only the text side
        options["state_dict"] = {tensors.full_name(name): _Unread(tensors, name) for name in tensors}
    module, report = factory.from_pretrained(
        None if "state_dict" in options else folder,
        config=settings,
        dtype=dtype,
        attn_implementation=IMPLEMENTATION,
        trust_remote_code=config.remote_code,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    # transformers would go on with random values in their place.
    if missing := report["missing_keys"]:
        raise JobError(f"the model's weights have no tensor `{min(missing)}`.")
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise JobError(f"`{name}` has the shape {tuple(found)}, but config.json implies {tuple(wanted)}.")
    for name in sorted(report["unexpected_keys"]) if config.quantization else ():
        if re.search(r"(scale|zero)[^.]*$", name):
            raise JobError(f"the weights hold `{name}`, which batchgen cannot apply. Name another release.")
    return module.eval().requires_grad_(False)


def widen_buffers(module: nn.Module, config: BridgeConfig) -> None:
    """Loading in bf16 also rounds the constants that a model computes. A float32 twin computes them again."""
    twin = skeleton(config.factory, config.settings, config.remote_code)
    for name, buffer in list(module.named_buffers()):
        if buffer.dtype == torch.bfloat16:
            owner, _, leaf = name.rpartition(".")
            part, wide = twin.get_submodule(owner), buffer.float()
            if leaf in part._non_persistent_buffers_set:
                setattr(part, leaf, wide)
                twin._init_weights(part)
                wide = getattr(part, leaf)
            setattr(module.get_submodule(owner), leaf, wide)


def called_by(run: Callable[[], object], module: nn.Module) -> set[str]:
    """The names of the modules that `run` calls."""
    called: set[str] = set()
    with ExitStack() as hooks:
        for name, part in module.named_modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda *_, name=name: called.add(name)))
        run()
    return called


def drop_other_modalities(module: Any, called: set[str]) -> list[str]:
    """Removes what text never reaches, such as a vision tower, and returns the short names."""
    if module.config.get_text_config(decoder=True) is module.config:
        return []
    base, dropped = module.base_model_prefix, []
    for name in [name for name, _ in module.base_model.named_children()]:
        if not any(f"{other}.".startswith(f"{base}.{name}.") for other in called):
            setattr(module.base_model, name, None)
            dropped.append(short_name(name))
    return dropped


def merged(adapter: Adapter | None, name: str, part: nn.Module, leaf: str) -> Any:
    """A module's own tensor, or None, with the adapter's change. A matrix is [outputs, inputs]."""
    tensor: Tensor | None = getattr(part, leaf)
    if tensor is None:
        return None
    tensor = tensor.detach().T if isinstance(part, Conv1D) and leaf == "weight" else tensor.detach()
    return adapter.apply(short_name(f"{name}.{leaf}"), tensor) if adapter else tensor


def move_to_kernels(module: nn.Module, called: set[str], kernels: Kernels, adapter: Adapter | None) -> None:
    """A matrix that is never called stays as it is, since its owner may read its weight."""
    for name in sorted(called, reverse=True):  # a module's parts come before it
        part = module.get_submodule(name)
        if is_matrix(part):
            weight, bias = (merged(adapter, name, part, leaf) for leaf in ("weight", "bias"))
            module.set_submodule(name, KernelLinear(kernels, weight, bias))
        elif is_experts(part) and (kernels.device.type == "cpu" or isinstance(kernels, GroupingKernels)):
            module.set_submodule(name, Experts(kernels, part))  # else transformers' own way is the faster
    for name, part in module.named_modules():
        for leaf in [leaf for leaf, _ in part.named_parameters(recurse=False)]:
            tensor = merged(adapter, name, part, leaf)
            tensor = tensor.T if isinstance(part, Conv1D) and leaf == "weight" else tensor
            # Some models keep a few tensors in float32 on purpose.
            dtype = torch.float32 if getattr(part, leaf).dtype == torch.float32 else kernels.dtype
            if tensor.is_floating_point():
                setattr(part, leaf, nn.Parameter(tensor.to(dtype), requires_grad=False))
    module.to(kernels.device)
