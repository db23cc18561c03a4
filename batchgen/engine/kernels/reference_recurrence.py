"""The gated delta rule in plain torch.

For each token, with a unit key k, the state S fades by `kept` and then moves what it recalls for k towards
the value v:  S = kept * S + k (x) strength * (v - kept * k S).  The token's result is q S.

A token at a time would be slow in torch. Within a block, the corrections are one triangular system.
"""

import torch
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.interface import DeltaRule

BLOCK = 64


class ReferenceRecurrence:
    def __init__(self, rule: DeltaRule, num_slots: int, device: torch.device) -> None:
        taps, channels = rule.convolution.shape
        self.rule = rule
        self.states = torch.empty(num_slots, rule.value_heads, rule.key_dim, rule.value_dim, device=device)
        self.past = torch.empty(num_slots, taps - 1, channels, device=device)
        weights = (rule.convolution, rule.decay_rate, rule.decay_bias, rule.norm)
        self._convolution, self._decay_rate, self._decay_bias, self._norm = (x.to(device) for x in weights)

    def __call__(self, x: Tensor, spans: Tensor) -> Tensor:
        rule, heads, listed = self.rule, self.rule.value_heads, spans.tolist()
        keys, values = rule.key_heads * rule.key_dim, heads * rule.value_dim
        mixed, gate, strength, pace = x.float().split([2 * keys + values, values, heads, heads], dim=1)
        mixed = torch.cat([self._convolve(mixed[first:end], *slots) for first, end, *slots in listed])
        q, k, v = functional.silu(mixed).split([keys, keys, values], dim=1)
        by_head = [  # [heads, T, ...]
            self._unit(q) * rule.key_dim**-0.5,
            self._unit(k),
            v.unflatten(1, (heads, -1)).transpose(0, 1),
            strength.sigmoid().T[..., None],
            (self._decay_rate * functional.softplus(pace + self._decay_bias)).T[..., None],
        ]
        results = []
        for first, end, source, target in listed:
            state = self.states[source] if source >= 0 else torch.zeros_like(self.states[0])
            for start in range(first, end, BLOCK):
                result, state = _block(state, *(part[:, start : min(end, start + BLOCK)] for part in by_head))
                results.append(result)
            self.states[target] = state
        normalised = functional.rms_norm(
            torch.cat(results, dim=1), [rule.value_dim], self._norm, rule.epsilon
        )
        return (normalised.transpose(0, 1).flatten(1) * functional.silu(gate)).to(x.dtype)

    def _convolve(self, inputs: Tensor, source: int, target: int) -> Tensor:
        known = torch.cat([self.past[source] if source >= 0 else torch.zeros_like(self.past[0]), inputs])
        self.past[target] = known[len(inputs) :]
        return torch.stack(
            [known[tap : tap + len(inputs)] * weights for tap, weights in enumerate(self._convolution)]
        ).sum(0)

    def _unit(self, x: Tensor) -> Tensor:
        rule = self.rule
        x = x.unflatten(1, (rule.key_heads, -1)).transpose(0, 1)
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(rule.value_heads // rule.key_heads, dim=0)


def _block(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, fading: Tensor
) -> tuple[Tensor, Tensor]:
    """`state` is [heads, key_dim, value_dim], and the rest are [heads, tokens, ...]."""
    kept = torch.exp(-fading.cumsum(1))  # of the first state, by each token
    # [heads, later, earlier]. Summed for each pair, since a difference of long sums would lose precision.
    between = torch.exp(-fading.expand(-1, -1, q.shape[1]).tril(-1).cumsum(1)).tril()
    wanted = strength * (v - kept * (k @ state))
    overlap = strength * between * (k @ k.mT)
    corrections = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    result = kept * (q @ state) + (between * (q @ k.mT)) @ corrections
    return result, kept[:, -1:] * state + (k * between[:, -1, :, None]).mT @ corrections
