"""The attention function that transformers calls. It finds its step in a keyword argument."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.interface import Heads, PagedAttention

IMPLEMENTATION = "batchgen"
STEP = "batchgen_step"


@dataclass(frozen=True)
class Reach:
    """Stands in for a mask, since some models state their window nowhere else."""

    window: int | None


class PagedStep:
    """One forward pass over pages. `layers` are in the order in which the model calls for attention."""

    def __init__(self, batch: Batch, layers: Sequence[PagedAttention]) -> None:
        self.batch = batch
        self._layers: Iterator[PagedAttention] = iter(layers)
        self._queries = torch.arange(len(batch.tokens), dtype=torch.int32, device=batch.tokens.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        dim, value_dim = query.shape[-1], value.shape[-1]
        if value_dim < dim:  # as in latent attention
            value = functional.pad(value, (0, dim - value_dim))
        qkv = torch.cat([x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value)], dim=1)
        attended = next(self._layers)(qkv.flatten(1).contiguous(), None, self.batch, self._queries)
        return attended.view(1, len(qkv), -1, dim)[..., :value_dim].contiguous()


@dataclass
class Rehearsal:
    """A forward pass that only notes what kind of attention each call asks for."""

    calls: list[Heads] = field(default_factory=list)  # calls that can share their pages have the same object
    _seen: list[tuple[Tensor, Tensor, Heads]] = field(default_factory=list)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if query.shape[2] != key.shape[2] or value.shape[-1] > query.shape[-1]:
            raise NotImplementedError("its attention has more keys than tokens, or values wider than keys")
        sinks = options.get("s_aux")
        heads = Heads(
            query=query.shape[1],
            key_value=key.shape[1],
            dim=query.shape[-1],
            scale=float(options.get("scaling") or query.shape[-1] ** -0.5),
            window=options["window"],
            softcap=options.get("softcap"),
            sinks=None if sinks is None else sinks.detach().float().contiguous(),
        )
        for earlier_key, earlier_value, earlier in self._seen:
            if (
                key is earlier_key
                and value is earlier_value
                and sinks is None
                and vars(earlier) == vars(heads)
            ):
                heads = earlier
        self._seen.append((key, value, heads))
        self.calls.append(heads)
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    mask = options.get("attention_mask", mask)
    if isinstance(mask, Tensor) or not getattr(module, "is_causal", True):
        raise NotImplementedError("its attention is not plainly causal")
    options["window"] = mask.window if isinstance(mask, Reach) else options.get("sliding_window")
    return options[STEP].attend(query, key, value, options), None


def _mask(*, local_size: int | None = None, **_: Any) -> Reach:
    return Reach(local_size)


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
