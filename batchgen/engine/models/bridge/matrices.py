"""Stand-ins for a transformers model's matrices, which multiply on batchgen's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.kernels.mixture import GroupingKernels, Mixture, SeparateExperts, Stack


def is_matrix(module: nn.Module) -> bool:
    """Subclasses do more than multiply, and the native kernels take inputs in pairs."""
    if type(module) is nn.Linear:
        return module.in_features % 2 == 0
    return type(module) is Conv1D and module.nx % 2 == 0


def is_experts(module: Any) -> bool:
    """Whether it keeps its experts in transformers' common layout."""
    if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
        return False
    return all(size % 2 == 0 for size in module.down_proj.shape[1:])


class KernelLinear(nn.Module):
    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        super().__init__()
        self._multiply = kernels.linear(weight.contiguous(), bias)
        self.out_features, self.in_features = weight.shape
        self.weight = torch.empty(0, dtype=kernels.dtype, device=kernels.device)  # models read its dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self.weight.dtype).contiguous()
        return self._multiply(rows).view(*x.shape[:-1], self.out_features).to(x.dtype)


class Experts(nn.Module):
    def __init__(self, kernels: Kernels, original: Any) -> None:
        super().__init__()

        def taken(name: str) -> Stack:
            weights = getattr(original, name).detach()
            biases = getattr(original, f"{name}_bias").detach() if original.has_bias else None
            delattr(original, name)
            return Stack(weights.transpose(1, 2) if original.is_transposed else weights, biases)

        self._dtype, gate = kernels.dtype, original._apply_gate
        self._mixture: Mixture
        if isinstance(kernels, GroupingKernels):
            self._mixture = kernels.mixture(taken("gate_up_proj"), gate, taken("down_proj"))
        else:
            ups, downs = (taken(name).linears(kernels) for name in ("gate_up_proj", "down_proj"))
            self._mixture = SeparateExperts(ups, gate, downs)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], [T, K], [T, K] -> [T, H]"""
        return self._mixture(hidden_states.to(self._dtype), top_k_index, top_k_weights).to(
            hidden_states.dtype
        )
