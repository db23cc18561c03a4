"""Moves a step to the GPU in one copy."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.triton.plan import AttentionPlan

Arrays = Mapping[str, NDArray[Any]]

_ALIGNMENT = 128  # bytes. Triton would compile a kernel again for a pointer that is less aligned than before


@dataclass(frozen=True, kw_only=True)
class PlannedBatch(Batch):
    """A batch on the device, with the arrays of its `AttentionPlan`."""

    slots: Tensor
    slot_copies: Tensor
    tiles: Tensor
    parts: Tensor
    num_parts: int


def batch_arrays(batch: Batch, plan: AttentionPlan) -> dict[str, NDArray[Any]]:
    """The tensors of a `PlannedBatch`, on the host."""
    own = {name: x.numpy() for name, x in vars(batch).items()}
    return own | {"slots": plan.slots, "slot_copies": plan.copies, "tiles": plan.tiles, "parts": plan.parts}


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
        views[name] = buffer[place].view(getattr(torch, array.dtype.name)).view(array.shape)
    buffer[: len(host)].copy_(host, non_blocking=True)
    return views


def padded_size(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _ALIGNMENT
