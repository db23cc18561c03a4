"""The angles of rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Rotary:
    def __init__(self, dim: int, rope: Mapping[str, Any]) -> None:
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        if rope["rope_type"] == "linear":
            frequencies /= rope["factor"]
        elif rope["rope_type"] == "llama3":
            # Slow frequencies are stretched by the factor, fast ones are kept, and those between are blended.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies *= kept + (1 - kept) / rope["factor"]
        self._frequencies: Tensor = frequencies
        self._table = torch.empty(0, dim)

    def __call__(self, positions: Tensor) -> Tensor:
        """[T] -> [T, dim]: the cosines, then the sines."""
        # Grown in fixed blocks, so that a position's angles never depend on the batch that first needed it.
        while len(self._table) <= int(positions.max()):
            start = len(self._table)
            angles = torch.arange(start, start + 1024, dtype=torch.float32)[:, None] * self._frequencies
            self._table = torch.cat([self._table, torch.cat([angles.cos(), angles.sin()], dim=1)])
        return self._table[positions]
