"""Stand-ins for a transformers model's matrices, which multiply on batchgen's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from batchgen.engine.kernels.interface import Kernels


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
    """Each expert multiplies the tokens that were routed to it, as one batch."""

    def __init__(self, kernels: Kernels, original: Any) -> None:
        super().__init__()

        def matrices(name: str) -> list[KernelLinear]:
            weights = getattr(original, name).detach()
            biases = (
                getattr(original, f"{name}_bias").detach() if original.has_bias else [None] * len(weights)
            )
            delattr(original, name)
            weights = weights.transpose(1, 2) if original.is_transposed else weights
            return [KernelLinear(kernels, weight, bias) for weight, bias in zip(weights, biases, strict=True)]

        self._ups, self._downs = matrices("gate_up_proj"), matrices("down_proj")
        self._gate = original._apply_gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], [T, K], [T, K] -> [T, H]"""
        experts, order = top_k_index.flatten().sort(stable=True)
        used, counts = (x.tolist() for x in experts.unique_consecutive(return_counts=True))
        inputs = hidden_states[order // top_k_index.shape[1]].split(counts)
        inner = self._gate(torch.cat([self._ups[e](x) for e, x in zip(used, inputs, strict=True)]))
        outputs = torch.cat([self._downs[e](x) for e, x in zip(used, inner.split(counts), strict=True)])
        by_token = outputs[order.argsort()].view(*top_k_index.shape, -1)
        return (by_token.float() * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
