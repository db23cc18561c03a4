"""Trains a student, and measures it on examples that were held out."""

import json
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.isotonic import IsotonicRegression
from sklearn.svm import LinearSVC

from batchgen.cascade.features import Matrix, Texts, trimmed
from batchgen.cascade.student import LIST, Floats, Guesses, LinearHead, Student, by_head
from batchgen.cascade.targets import Target, Values
from batchgen.grammar.schema.shapes import to_json
from batchgen.learning.embedder import Embedder
from batchgen.store.keys import Mask

_FOLDS = 5
_ENOUGH_HELD_OUT = 1500  # no further fold is trained for
_MOST_VALUES = 1000  # of a field, and items of its lists; rarer ones are never given
_MOST_SEEN = 256
_UNKNOWN = -1


class TrainingRow(NamedTuple):
    text: str
    values: Values
    judges: bool = True  # whether the student is measured against it


@dataclass(frozen=True)
class Trained:
    """`right` and `sureness` are of the held-out examples, each from a model that had not seen its text."""

    student: Student
    right: NDArray[np.float64]  # by example and field: 1, 0, or NaN where it has no value
    sureness: Floats

    @property
    def wrong(self) -> Mask:
        return np.asarray((self.right == 0).any(axis=1))


def train(
    target: Target,
    examples: Sequence[TrainingRow],
    ends: Sequence[str],
    embedder: Embedder,
    watch: Callable[[], None],
    *,
    embedded: bool,
) -> Trained:
    """Every field has a value in some example. `watch` is called often, and may raise to stop."""
    texts = Texts([trimmed(each.text, ends) for each in examples], embedder)
    columns, idf = texts.vocabulary()
    matrix = texts.matrix(columns, idf, embedded=embedded).astype(np.float64)
    heads = [head for field in target.fields for head in _heads(field.own_name, examples)]
    choices = np.stack([_choices(head, examples) for head in heads], axis=1)

    def fit(rows: Mask) -> NDArray[np.float32]:
        found = []
        for head, own in zip(heads, choices.T, strict=True):
            watch()
            known = rows & (own != _UNKNOWN)
            found.append(_fit(matrix[known], own[known], len(head["values"])))
        return np.hstack(found)

    folds = np.array([zlib.crc32(text.encode(errors="replace")) % _FOLDS for text in texts.texts])
    judges, held = np.array([each.judges for each in examples]), np.zeros(len(examples), np.bool_)
    margins = np.zeros((len(examples), sum(len(head["values"]) for head in heads)), np.float32)
    for fold in range(_FOLDS):
        if (out := (folds == fold) & judges).any() and held.sum() < _ENOUGH_HELD_OUT:
            weights = fit(folds != fold)
            margins[out], held = matrix[out] @ weights[:-1] + weights[-1], held | out
    for head, scores, own in zip(heads, by_head(margins, heads), choices.T, strict=True):
        known = held & (own != _UNKNOWN)
        head["sharpness"] = _sharpness(scores[known], own[known])
        head["rare"] = _rare(scores[known], own[known])

    whole, counts = np.unique(choices[(choices != _UNKNOWN).all(axis=1)], axis=0, return_counts=True)
    student = Student(
        *(list(ends), columns, idf, embedder.identity if embedded else None, heads),
        weights=fit(np.ones_like(held)),
        lists={field.own_name: _lists(field.own_name, examples) for field in target.fields},
        seen=whole[np.argsort(-counts, kind="stable")[:_MOST_SEEN]],
        calibration=np.zeros((2, 1)),
        exponent=1,
        report={},
    )
    held_out = [each for each, is_held in zip(examples, held, strict=True) if is_held]
    return measured(student, student.decide(margins[held], target), held_out, target)


def measured(student: Student, guesses: Guesses, examples: Sequence[TrainingRow], target: Target) -> Trained:
    """Calibrates the student by its guesses for examples that it has not seen."""
    right = np.full((len(examples), len(target.fields)), np.nan)
    for row, example in enumerate(examples):
        given = student.values(np.array([each[row].argmax() for each in guesses.logs]))
        for column, field in enumerate(target.fields):
            if (name := field.own_name) in example.values:
                right[row, column] = to_json(given[name]) == to_json(example.values[name])
    wrong, exponents = (right == 0).any(axis=1), np.geomspace(0.05, 20, 61)
    expected = (1 - guesses.sureness[:, None] ** exponents).sum(axis=0)
    exponent = float(exponents[np.abs(expected - wrong.sum() - 1).argmin()])
    curve = IsotonicRegression(increasing=False).fit(guesses.sureness, wrong.astype(np.float64))
    # No mistake in n examples does not make the chance of one 0.
    calibration = np.stack([curve.X_thresholds_, np.maximum(curve.y_thresholds_, 1 / len(examples))])
    return Trained(replace(student, calibration=calibration, exponent=exponent), right, guesses.sureness)


def _heads(field: str, examples: Sequence[TrainingRow]) -> Iterator[LinearHead]:
    values = [each.values[field] for each in examples if field in each.values]
    common = [value for value, _ in Counter(map(_kind, values)).most_common(_MOST_VALUES)]
    yield LinearHead(field=field, item=None, values=common, sharpness=1, rare=[])
    places: dict[str, list[float]] = defaultdict(list)
    for items in (each for each in values if isinstance(each, list)):
        for place, item in enumerate(items):
            places[to_json(item)].append((place + 0.5) / len(items))
    kept = sorted(places, key=lambda item: -len(places[item]))[:_MOST_VALUES]
    for item in sorted(kept, key=lambda item: float(np.mean(places[item]))):  # in their usual order
        yield LinearHead(field=field, item=item, values=["false", "true"], sharpness=1, rare=[])


def _kind(value: object) -> str:
    return LIST if isinstance(value, list) else to_json(value)


def _choices(head: LinearHead, examples: Sequence[TrainingRow]) -> NDArray[np.int32]:
    field, numbers = head["field"], {value: number for number, value in enumerate(head["values"])}

    def choice(value: Any) -> int:
        if head["item"] is None:
            return numbers.get(_kind(value), _UNKNOWN)
        return isinstance(value, list) and head["item"] in map(to_json, value)

    return np.array([choice(e.values[field]) if field in e.values else _UNKNOWN for e in examples], np.int32)


def _lists(field: str, examples: Sequence[TrainingRow]) -> list[list[Any]]:
    values = (each.values.get(field) for each in examples)
    counts = Counter(to_json(value) for value in values if isinstance(value, list))
    return [json.loads(text) for text, _ in counts.most_common(_MOST_VALUES)]


def _fit(matrix: Matrix, choices: NDArray[np.int32], values: int) -> NDArray[np.float32]:
    """Each value against the rest. One with no example gets the margin of a certain no."""
    weights, present = np.zeros((matrix.shape[1] + 1, values), np.float32), np.unique(choices)
    weights[-1] = -1
    if len(present) < 2:
        weights[-1, present] = 1
        return weights
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the test judges the result either way
        warnings.filterwarnings("ignore", "The number of unique classes")
        machine = LinearSVC(dual=True, tol=0.05, max_iter=100, random_state=0).fit(matrix, choices)
    found = np.vstack([machine.coef_.T, machine.intercept_])
    weights[:, present] = np.hstack([-found, found]) if len(present) == 2 else found
    return weights


def _sharpness(margins: NDArray[np.float32], choices: NDArray[np.int32]) -> float:
    """The one that makes held-out choices likeliest, with one example's worth of doubt spread over all."""
    if not len(choices):
        return 1.0

    def loss(sharpness: float) -> float:
        logs = log_softmax(margins.astype(np.float64) * sharpness, axis=1)
        return -float(logs[np.arange(len(choices)), choices].sum() + logs.mean())

    return round(float(minimize_scalar(loss, bounds=(0.01, 20), options={"xatol": 0.01}).x), 2)


def _rare(margins: NDArray[np.float32], choices: NDArray[np.int32]) -> list[int]:
    """The values with under a tenth of the examples and half an even share, unless nearly always found."""
    values = margins.shape[1]
    counts = np.bincount(choices, minlength=values)
    found = np.bincount(choices[margins.argmax(axis=1) == choices], minlength=values)
    is_rare = (counts < len(choices) * min(0.1, 0.5 / values)) & (found < 0.9 * (counts + 1))
    return list(map(int, np.flatnonzero(is_rare)))
