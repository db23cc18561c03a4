"""Chooses each sequence's next token from among those that its guide allows."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.request import Sampling
from batchgen.engine.sequence import Sequence

Head = Callable[[Tensor, Tensor | None], Tensor]

# Full logits are large, so they are made for this many sequences at a time.
FULL_HEAD_ROWS = 96


def choose_tokens(head: Head, hidden: Tensor, sequences: list[Sequence]) -> list[int]:
    """`hidden` is [len(sequences), H]."""
    chosen = [0] * len(sequences)
    narrow = [(row, sequence.few) for row, sequence in enumerate(sequences) if sequence.few is not None]
    wide = [row for row, sequence in enumerate(sequences) if sequence.few is None]

    if narrow:
        union = np.unique(np.concatenate([few for _, few in narrow]))
        table = head(hidden[[row for row, _ in narrow]], torch.from_numpy(union)).numpy()
        for (row, few), logits in zip(narrow, table, strict=True):
            chosen[row] = int(few[_pick(logits[union.searchsorted(few)], sequences[row])])

    for start in range(0, len(wide), FULL_HEAD_ROWS):
        rows = wide[start : start + FULL_HEAD_ROWS]
        for row, logits in zip(rows, head(hidden[rows], None).numpy(), strict=True):
            chosen[row] = _pick_masked(logits, sequences[row])
    return chosen


def _pick_masked(logits: NDArray[np.float32], sequence: Sequence) -> int:
    if sequence.request.sampling.temperature == 0:
        best = int(logits.argmax())
        if int(sequence.mask[best >> 5]) >> (best & 31) & 1:  # usual, and spares unpacking the mask
            return best
    bits = np.unpackbits(sequence.mask.view(np.uint8), count=len(logits), bitorder="little")
    allowed = bits.view(np.bool_).nonzero()[0]
    return int(allowed[_pick(logits[allowed], sequence)])


def _pick(logits: NDArray[np.float32], sequence: Sequence) -> int:
    sampling = sequence.request.sampling
    if sampling.temperature == 0:
        return int(logits.argmax())
    return sample(logits, sampling, _uniform(sequence))


def sample(logits: NDArray[np.float32], sampling: Sampling, uniform: float) -> int:
    """The index at which the cumulative probability passes `uniform`, after top-k and then top-p."""
    peak = logits.max()
    if not np.isfinite(peak):
        return int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - peak) / sampling.temperature)
    kept = np.arange(len(weights))
    if sampling.top_k is not None and sampling.top_k < len(weights):
        kept = kept[weights >= np.partition(weights, -sampling.top_k)[-sampling.top_k]]
        kept = np.sort(kept[np.argsort(-weights[kept], kind="stable")[: sampling.top_k]])
    if sampling.top_p < 1:
        mass = weights[kept].sum()
        # Tokens this light cannot together hold the mass outside the nucleus, so they need no sorting.
        kept = kept[weights[kept] >= (1 - sampling.top_p) * mass / len(kept) / 2]
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        kept = np.sort(kept[: weights[kept].cumsum().searchsorted(sampling.top_p * mass) + 1])
    cumulative = weights[kept].cumsum()
    return int(kept[min(int(cumulative.searchsorted(uniform * cumulative[-1], "right")), len(kept) - 1)])


def _uniform(sequence: Sequence) -> float:
    """A number in [0, 1) that depends on the seed, the sample's number and the tokens so far alone."""
    sampling = sequence.request.sampling
    digest = hashlib.blake2b(f"{sampling.seed}/{sampling.sample}/{sampling.attempt}/".encode(), digest_size=8)
    digest.update(np.array(sequence.tokens, "<u4").tobytes())
    return (int.from_bytes(digest.digest(), "little") >> 11) / 2**53
