"""Lays sequences end to end after one copy of their common start, so that a step computes that once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from batchgen.engine.pages import common_length
from batchgen.tools.tuning.sequences import TrainingSequence

PACKED_ATTENTION = "batchgen_packed"

# Sequences attend in blocks of about this many tokens. A block wastes the products between its sequences,
# which on a GPU cost less than more calls would.
_CPU_BLOCK_TOKENS, _GPU_BLOCK_TOKENS = 128, 2048
_MOST_SCORES = 1 << 20  # of one head in one block, to keep for the backward pass


@dataclass(frozen=True)
class Pack:
    tokens: Tensor
    positions: Tensor
    sizes: list[int]  # of the common start, and then of each block
    masks: list[Tensor]  # for each block, what its tokens see of the common start and of the block
    choosing: Tensor  # for each target, the index of the token whose logits choose it
    chosen: Tensor
    allowed: Tensor  # [targets, the vocabulary's size rounded up]

    @classmethod
    def of(cls, sequences: Sequence[TrainingSequence], device: torch.device) -> Self:
        shared = _shared_length(sequences)
        tokens, positions, choosing = list(sequences[0].tokens[:shared]), list(range(shared)), []
        blocks: list[list[int]] = []  # for each token, the number of its sequence
        most = _CPU_BLOCK_TOKENS if device.type == "cpu" else _GPU_BLOCK_TOKENS
        for number, each in enumerate(sequences):
            own, shift = each.tokens[shared:], len(tokens) - shared
            choosing += [t.position + shift * (t.position >= shared) for t in each.targets]
            tokens += own
            positions += range(shared, len(each.tokens))
            if own and (not blocks or len(blocks[-1]) + len(own) > most):
                blocks.append([])
            if own:
                blocks[-1] += [number] * len(own)
        targets = [target for each in sequences for target in each.targets]
        words = np.stack([target.allowed for target in targets])
        return cls(
            torch.tensor([tokens], device=device),
            torch.tensor([positions], device=device),
            [shared, *map(len, blocks)],
            [_mask(shared, torch.tensor(block, device=device)) for block in blocks],
            torch.tensor(choosing, device=device),
            torch.tensor([target.token for target in targets], device=device),
            torch.from_numpy(np.unpackbits(words.view(np.uint8), 1, bitorder="little").view(bool)).to(device),
        )


def within(sequences: Sequence[TrainingSequence], most: int) -> Iterator[Sequence[TrainingSequence]]:
    """Groups that have at most that many tokens after their common start, or else one sequence."""
    shared, group, size = _shared_length(sequences), list[TrainingSequence](), 0
    for each in sequences:
        if group and size + len(each.tokens) - shared >= most:
            yield group
            group, size = [], 0
        group.append(each)
        size += len(each.tokens) - shared
    yield group


def _shared_length(sequences: Sequence[TrainingSequence]) -> int:
    return min(common_length(sequences[0].tokens, each.tokens) for each in sequences)


def _mask(shared: int, owners: Tensor) -> Tensor:
    own = (owners[:, None] == owners).tril()
    return torch.cat([own.new_ones(len(owners), shared), own], dim=1)


def _attend(
    module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, *, pack: Pack, **options: Any
) -> tuple[Tensor, None]:
    """In the form that transformers calls. The tensors are [1, heads, tokens, a head's size]."""
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    shared, *blocks = zip(*(each.split(pack.sizes, dim=2) for each in (query, key, value)), strict=True)
    results = [_attention(shared[0], shared[1], shared[2], None, scale)] if pack.sizes[0] else []
    for (queries, keys, values), seen in zip(blocks, pack.masks, strict=True):
        keys, values = torch.cat([shared[1], keys], dim=2), torch.cat([shared[2], values], dim=2)
        results.append(_attention(queries, keys, values, seen, scale))
    return torch.cat([each.transpose(1, 2) for each in results], dim=1), None


def _attention(query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float) -> Tensor:
    """Without `seen` it is causal. On a CPU, plain products go backward much faster than torch's kernel."""
    (_, heads, count, size), (_, groups, length, _) = query.shape, key.shape
    if query.device.type != "cpu" or count * length > _MOST_SCORES:
        return scaled_dot_product_attention(
            query, key, value, seen, is_causal=seen is None, scale=scale, enable_gqa=True
        )
    bias = query.new_full((count, length), -torch.inf)
    bias = bias.triu(1) if seen is None else bias.masked_fill(seen, 0)
    queries = query.reshape(groups, -1, size)
    scores = torch.baddbmm(bias.repeat(heads // groups, 1), queries, key[0].mT, alpha=scale)
    return (scores.softmax(-1) @ value[0]).view(1, heads, count, -1)


AttentionInterface.register(PACKED_ATTENTION, _attend)
