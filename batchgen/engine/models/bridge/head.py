"""Takes the output head out of a transformers model, so that only the logits in question are computed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from batchgen.engine.kernels.interface import OutputHead


class ReachedHead(Exception):
    """Ends a forward pass, and carries what the head was given."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Tap(nn.Module):
    """Stands where the head was. It ends the pass, unless it has `logits` to hand on."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype)  # models read its dtype
        self.logits: Tensor | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        if self.logits is None:
            raise ReachedHead(hidden)
        return self.logits.to(hidden.device, copy=True)[None, None]


@dataclass(frozen=True)
class Finish:
    """What a model does to its logits after the head."""

    scale: float
    cap: float | None

    @classmethod
    def observe(cls, finish: Callable[[Tensor], Tensor], width: int) -> "Finish":
        """Each family has its own config keys for this, so the model is asked directly."""
        given = torch.linspace(-60, 60, width)
        given[0], given[1] = 2.0**-10, 2.0**40
        seen = finish(given)
        scale, far = float(seen[0] / given[0]), float(seen[1])
        found = cls(scale, far if far < 2.0**20 else None)
        if seen.shape != given.shape or not torch.allclose(found(given), seen, rtol=1e-4, atol=1e-4):
            raise NotImplementedError("it changes its logits by more than a scale and a cap")
        return found

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


@dataclass(frozen=True)
class Head:
    matrix: OutputHead
    bias: Tensor | None
    finish: Finish

    def __call__(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        tokens = None if tokens is None else tokens.to(hidden.device)
        logits = self.matrix(hidden, tokens)
        if self.bias is not None:
            logits = logits + (self.bias if tokens is None else self.bias[tokens])
        return self.finish(logits)
