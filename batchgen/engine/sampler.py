"""Chooses each sequence's next token from among those that its guide allows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.request import Decision, Sampling
from batchgen.engine.sequence import Choice

Head = Callable[[Tensor, Tensor | None], Tensor]
Logits = NDArray[np.float32]
Chosen = tuple[int | None, Decision | None]  # no token, where the arithmetic has overflowed

# Full logits are large, so they are made for this many sequences at a time.
FULL_HEAD_ROWS = 96
# Tokens this far below the chosen one's logit are left out of its probability: each is under 1e-7 of it.
NEGLIGIBLE = 16.0


def choose_tokens(head: Head, hidden: Tensor, choices: Sequence[Choice]) -> list[Chosen]:
    """`hidden` is [len(choices), H]."""
    chosen: list[Chosen] = [(0, None)] * len(choices)
    narrow = [row for row, choice in enumerate(choices) if choice.few is not None]
    wide = [row for row, choice in enumerate(choices) if choice.few is None]

    if narrow:
        few = FewTokens([choices[row] for row in narrow])
        table = head(hidden[narrow], torch.from_numpy(few.union)).numpy()
        for row, each in zip(narrow, few.choose(table.ravel()[few.cells]), strict=True):
            chosen[row] = each

    for start in range(0, len(wide), FULL_HEAD_ROWS):
        rows = wide[start : start + FULL_HEAD_ROWS]
        for row, logits in zip(rows, head(hidden[rows], None).numpy(), strict=True):
            chosen[row] = _among_many(logits, choices[row])
    return chosen


class FewTokens:
    """Choices that each allow only a few tokens, which are laid end to end to make them all at once."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        lists = [choice.few for choice in choices if choice.few is not None]
        self._choices, self._tokens = choices, np.concatenate(lists)
        self._sizes = np.array([*map(len, lists)])
        self._starts = self._sizes.cumsum() - self._sizes
        self._rows = np.arange(len(lists)).repeat(self._sizes)
        places = np.zeros(self._tokens.max() + 1, np.int32)
        places[self._tokens] = 1
        self.union = np.flatnonzero(places == 1)
        places[self.union] = np.arange(len(self.union))
        self.cells = self._rows * len(self.union) + places[self._tokens]  # in a table of [choices, union]

    def choose(self, logits: Logits) -> list[Chosen]:
        """`logits` are those of `cells`. Each choice comes out as `_among_few` would make it."""
        choices, starts = self._choices, self._starts
        peaks = np.maximum.reduceat(logits, starts)
        is_peak = logits == peaks[self._rows]
        picked = np.minimum.reduceat(np.where(is_peak, np.arange(len(logits)), len(logits) - 1), starts)
        temperatures = np.array([choice.sampling.temperature for choice in choices], np.float64)
        is_finite = np.isfinite(peaks)
        if temperatures.any():
            is_sampled = (temperatures > 0) & is_finite
            with np.errstate(all="ignore"):  # in the rows that are not sampled
                picked = np.where(is_sampled, starts + self._sample(logits, peaks, temperatures), picked)
        chosen: list[Chosen] = [(token, None) for token in self._tokens[picked].tolist()]
        for row in {*np.flatnonzero(~is_finite).tolist(), *_unusual(choices)}:
            some = slice(starts[row], starts[row] + self._sizes[row])
            chosen[row] = _among_few(logits[some], self._tokens[some], choices[row])
        return chosen

    def _sample(self, logits: Logits, peaks: Logits, temperatures: NDArray[np.float64]) -> NDArray[np.intp]:
        """`sample` for each row. Its weights are added up from zero and in order, so they round alike."""
        rows, sizes = self._rows, self._sizes
        weights = np.zeros((len(sizes), sizes.max()))
        columns = np.arange(len(logits)) - self._starts[rows]
        weights[rows, columns] = np.exp((logits.astype(np.float64) - peaks[rows]) / temperatures[rows])
        cumulative = weights.cumsum(axis=1)
        targets = np.array([choice.uniform for choice in self._choices]) * cumulative[:, -1]
        indices: NDArray[np.intp] = np.minimum((cumulative <= targets[:, None]).sum(axis=1), sizes - 1)
        return indices


def _unusual(choices: Sequence[Choice]) -> list[int]:
    """Those that are steered, recorded, or sampled from only the likeliest tokens."""
    return [
        row
        for row, each in enumerate(choices)
        if each.record or each.bias is not None or each.sampling.top_p < 1 or each.sampling.top_k is not None
    ]


def _among_few(logits: Logits, few: NDArray[np.intp], choice: Choice) -> Chosen:
    steered = logits if choice.bias is None else logits + choice.bias
    index = _pick(steered, choice)
    if not steered[index] < np.inf:
        return None, None
    if not choice.record:
        return int(few[index]), None
    return int(few[index]), Decision(choice.position, float(_softmax(steered)[index]), few, _softmax(logits))


def _among_many(logits: Logits, choice: Choice) -> Chosen:
    token = int(logits.argmax())
    if not logits[token] < np.inf:
        return None, None
    peak = logits[token]
    # Most often the likeliest token is allowed, and the mask needs no unpacking.
    if choice.sampling.temperature or choice.weighs_mask or not choice.allows(token):
        bits = np.unpackbits(choice.mask.view(np.uint8), count=len(logits), bitorder="little")
        allowed = bits.view(np.bool_).nonzero()[0]
        token = int(allowed[index := _pick(own := logits[allowed], choice)])
        if choice.weighs_mask:
            mass = float(np.exp(own - peak).sum() / np.exp(logits - peak).sum())
            return token, Decision(choice.position, float(_softmax(own)[index]), mass=mass)
    if not choice.record:
        return token, None
    rivals = (logits > logits[token] - NEGLIGIBLE).nonzero()[0]
    rivals = rivals[choice.mask[rivals >> 5] >> (rivals & 31) & 1 == 1]
    mass = float(np.exp(np.minimum(logits[rivals] - logits[token], 60)).sum())
    return token, Decision(choice.position, 1 / max(mass, 1.0))


def _softmax(logits: Logits) -> Logits:
    weights = np.exp(logits - logits.max())
    probabilities: Logits = weights / weights.sum()
    return probabilities


def _pick(logits: Logits, choice: Choice) -> int:
    if choice.sampling.temperature == 0:
        return int(logits.argmax())
    return sample(logits, choice.sampling, choice.uniform)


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
