"""The labels that a model favours whatever the row says, and how to divide that favour out.

This is Batch Calibration (Zhou et al., 2023), applied to each token of a label. A label's prior is the
mean probability, over a sample of rows, of the tokens that lead on to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Completion, Guide
from batchgen.grammar import AnswerFormat, AnswerGuide, Vocabulary
from batchgen.grammar.answer import OpenLabels

Priors = Mapping[str, Mapping[str, float]]  # place -> token id -> what is added to its logit
LabelOdds = tuple[OpenLabels, dict[int, float]]  # each allowed token's probability, before correction

# A place that few rows reach says more about those rows than about the model, so it is corrected less.
_HALF_TRUST_ROWS = 4
_LEAST_PRIOR = 1e-6


@dataclass(frozen=True)
class Corrector:
    """The engine's `Steering` for one question."""

    format: AnswerFormat
    priors: Priors

    def __call__(self, guide: Guide, allowed: NDArray[np.intp]) -> NDArray[np.float32] | None:
        labels = self._labels(guide)
        if labels is None or (biases := self.priors.get(labels.place)) is None:
            return None
        return np.array([biases.get(str(token), 0.0) for token in allowed.tolist()], np.float32)

    def odds(self, completion: Completion) -> list[LabelOdds]:
        """At each choice among labels that the completion reached."""
        found = []
        for decision in completion.decisions:
            labels = self._labels(completion.request.guide, decision.position)
            if labels and decision.allowed is not None and decision.unsteered is not None:
                pairs = zip(decision.allowed.tolist(), decision.unsteered.tolist(), strict=True)
                found.append((labels, dict(pairs)))
        return found

    def _labels(self, guide: Guide, position: int | None = None) -> OpenLabels | None:
        assert isinstance(guide, AnswerGuide)
        text = guide.text(position)
        return None if text is None else self.format.open_labels(text)


def estimate_priors(odds: Iterable[LabelOdds], vocabulary: Vocabulary) -> Priors:
    places: dict[OpenLabels, list[dict[int, float]]] = defaultdict(list)
    for labels, probabilities in odds:
        places[labels].append(probabilities)
    return {labels.place: _biases(vocabulary, labels, rows) for labels, rows in places.items()}


def _biases(vocabulary: Vocabulary, labels: OpenLabels, rows: list[dict[int, float]]) -> dict[str, float]:
    """After these, each label is as likely as any other on average, however its tokens are split."""
    tokens = sorted({token for row in rows for token in row})
    means = np.array([[row.get(token, 0.0) for token in tokens] for row in rows]).mean(axis=0)
    leads = np.array([_leads_to(vocabulary.decode([t]), labels.endings) for t in tokens])
    priors = np.maximum(means @ leads, _LEAST_PRIOR)  # [labels]
    share = means[leads.any(axis=1)].sum() / len(labels.endings)
    trust = len(rows) / (len(rows) + _HALF_TRUST_ROWS)
    factors = leads @ (share / priors)
    return {str(t): round(trust * float(np.log(f)), 4) for t, f in zip(tokens, factors, strict=True) if f > 0}


def _leads_to(token: bytes, endings: Sequence[bytes]) -> list[bool]:
    """The labels that a token continues, or else the one that it finishes."""
    continued = [ending.startswith(token) for ending in endings]
    if any(continued):
        return continued
    finished = max((ending for ending in endings if token.startswith(ending)), key=len, default=None)
    return [ending == finished for ending in endings]
