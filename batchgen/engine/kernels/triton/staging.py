"""Moves a step to the GPU in one copy."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.triton.plan import AttentionPlan, for_window_layers

Arrays = Mapping[str, NDArray[Any]]

BY_KIND_OF_LAYER = ("slots", "slot_copies", "tiles")  # each may have a twin, such as `window_slots`
_ALIGNMENT = 128  # bytes. Triton would compile a kernel again for a pointer that is less aligned than before


@dataclass(frozen=True, kw_only=True)
class PlannedBatch(Batch):
    """A batch on the device, with the arrays of its `AttentionPlan`."""

    slots: Tensor
    slot_copies: Tensor
    tiles: Tensor
    parts: Tensor
    num_parts: int
    window_slots: Tensor | None = None
    window_slot_copies: Tensor | None = None
    window_tiles: Tensor | None = None

    def for_layer(self, window: int | None) -> Self:
        if window is None or self.window_slots is None:
            return self
        own: dict[str, Any] = {name: getattr(self, f"window_{name}") for name in BY_KIND_OF_LAYER}
        return replace(self, **own)


def batch_arrays(batch: Batch, plan: AttentionPlan) -> dict[str, NDArray[Any]]:
    """The tensors of a `PlannedBatch`, on the host."""
    arrays = {name: x.numpy() for name, x in vars(batch).items() if not name.startswith("window_")}
    arrays |= {"slots": plan.slots, "slot_copies": plan.copies, "tiles": plan.tiles, "parts": plan.parts}
    if len(batch.window_owners):
        own = for_window_layers(plan, batch)
        arrays |= {"window_slots": own.slots, "window_slot_copies": own.copies, "window_tiles": own.tiles}
    return arrays


def planned_batch(batch: Batch, tensors: Mapping[str, Tensor], num_parts: int) -> PlannedBatch:
    names = {field.name for field in fields(PlannedBatch)}
    moved = {name: x for name, x in tensors.items() if name in names}
    return PlannedBatch(**(vars(batch) | moved), num_parts=num_parts)


def upload(arrays: Arrays, device: torch.device, into: Tensor | None = None) -> dict[str, Tensor]:
    """Views of one buffer of bytes on the device, in which the arrays lie in order.

    The host does not wait for the copy. torch reuses a pinned block only when the copies from it are over.
    """
    starts = np.cumsum([0, *(padded_size(array.nbytes) for array in arrays.values())]).tolist()
    host = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    buffer = torch.empty(starts[-1], dtype=torch.uint8, device=device) if into is None else into
    memory, views = host.numpy(), {}
    for (name, array), start in zip(arrays.items(), starts, strict=False):
        place = slice(start, start + array.nbytes)
        memory[place].view(array.dtype)[:] = array.ravel()
        views[name] = buffer[place].view(_torch_dtype(array.dtype)).view(array.shape)
    buffer[: len(host)].copy_(host, non_blocking=True)
    return views


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


def padded_size(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _ALIGNMENT
