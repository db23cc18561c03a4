"""The angles of rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batchgen.engine.models.families import yarn_gain

Rope = Mapping[str, Any]

BLOCK = 1024


def rotation_table(rope: Rope, positions: int, divisors: Tensor | None = None) -> Tensor:
    """[at least `positions`, rotary dim]: the cosines, then the sines."""
    frequencies, gain = _frequencies(rope), _gain(rope)
    if divisors is not None:
        frequencies /= divisors
    # In fixed blocks, so that a position's angles never depend on the table's length.
    blocks = [
        torch.arange(start, start + BLOCK, dtype=torch.float32)[:, None] * frequencies
        for start in range(0, positions, BLOCK)
    ]
    return torch.cat([torch.cat([angles.cos(), angles.sin()], dim=1) * gain for angles in blocks])


def _frequencies(rope: Rope) -> Tensor:
    """`dynamic` scaling starts only past the context's length, so here it is the same as none."""
    dim, kind, factor = rope["dim"], rope["rope_type"], rope["factor"]
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    # In llama3 and yarn, slow frequencies are stretched, fast ones are kept, and those between are blended.
    if kind == "llama3":
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies *= kept + (1 - kept) / factor
    elif kind == "yarn":
        first, last = _yarn_blend(rope)
        kept = 1 - ((torch.arange(dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
        frequencies *= kept + (1 - kept) / factor
    elif kind == "linear":
        frequencies /= factor
    elif kind == "longrope":
        frequencies /= torch.tensor(rope["short_factor"], dtype=torch.float32)
    return frequencies


def _yarn_blend(rope: Rope) -> tuple[float, float]:
    """The numbers of the first and the last frequency that are blended."""

    def making(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return float(rope["dim"] / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"]))

    first, last = making(rope.get("beta_fast") or 32), making(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, rope["dim"] - 1)


def _gain(rope: Rope) -> float:
    """Schemes that stretch the context also sharpen attention, by scaling queries and keys."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope["rope_type"] == "yarn":
        return yarn_gain(rope)
    return math.sqrt(
        1 + math.log(max(rope["factor"], 1)) / math.log(rope["original_max_position_embeddings"])
    )
