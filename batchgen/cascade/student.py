"""A trained student: a linear model for each choice in an answer, as plain arrays."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from typing_extensions import TypedDict

from batchgen.cascade.features import Texts
from batchgen.cascade.targets import Target, Values
from batchgen.grammar.schema.shapes import to_json

Floats = NDArray[np.float64]

LIST = "list"  # stands for any list among a field's values, which are JSON
# A support vector machine scores other rows at -1 or less. One that a rare label lifts above this may be its.
_SUSPECT_MARGIN = -0.7


class LinearHead(TypedDict):
    """One choice: a field's value, or whether the field's list has `item`."""

    field: str
    item: str | None
    values: list[str]
    sharpness: float  # turns margins into log-probabilities
    rare: list[int]  # the values that are seldom given, and that the student tends to miss


@dataclass(frozen=True)
class Guesses:
    """For each text."""

    answers: list[str | None]  # None when the likeliest values are not valid together
    chances: Floats  # of each field
    suspect: NDArray[np.bool_]  # it may have a rare label that was not given
    logs: Sequence[Floats]  # for each head, of each value

    @property
    def sureness(self) -> Floats:
        return np.asarray(self.chances.prod(axis=1))


@dataclass(frozen=True, eq=False)
class Student:
    ends: Sequence[str]  # of every prompt, which it does not read
    columns: NDArray[np.int32]
    idf: NDArray[np.float32]
    embedder: str | None  # its identity
    heads: Sequence[LinearHead]
    weights: NDArray[np.float32]  # a column for each value of each head; the last row is the bias
    lists: dict[str, list[list[Any]]]  # each field's, as they were written, the commonest first
    seen: NDArray[np.int32]  # the commonest whole answers, as each head's choice
    calibration: Floats  # sureness, and how often held-out answers with it were wrong
    exponent: float  # corrects sureness, which takes the heads to err independently
    report: dict[str, Any]  # what its training measured

    def guess(self, texts: Texts, target: Target) -> Guesses:
        matrix = texts.matrix(self.columns, self.idf, embedded=self.embedder is not None)
        return self.decide(matrix @ self.weights[:-1] + self.weights[-1], target)

    def decide(self, margins: NDArray[np.float32], target: Target) -> Guesses:
        names = [field.own_name for field in target.fields]
        chances, suspect = np.ones((len(margins), len(names))), np.zeros(len(margins), np.bool_)
        logs = []
        for head, own in zip(self.heads, by_head(margins, self.heads), strict=True):
            logs.append(log_softmax(own.astype(np.float64) * head["sharpness"], axis=1))
            chances[:, names.index(head["field"])] *= np.exp(logs[-1].max(axis=1))
            best = own.argmax(axis=1)
            for value in head["rare"]:
                suspect |= (own[:, value] > _SUSPECT_MARGIN) & (best != value)
        choices = np.stack([each.argmax(axis=1) for each in logs], axis=1)
        distinct, which = np.unique(choices, axis=0, return_inverse=True)
        answers = [target.text(self.values(each)) for each in distinct]
        return Guesses([answers[number] for number in which.ravel().tolist()], chances, suspect, logs)

    def doubt(self, sureness: Floats) -> Floats:
        """The chance of a wrong answer. Held-out rows give steps, and the student's own view breaks ties."""
        return np.asarray((np.interp(sureness, *self.calibration) + 1 - sureness**self.exponent) / 2)

    def alternatives(self, guesses: Guesses, row: int, target: Target) -> Iterator[tuple[str, list[float]]]:
        """The valid answers that it was trained on, the likeliest first, each with its fields' chances."""
        logs = np.stack([each[row, own] for each, own in zip(guesses.logs, self.seen.T, strict=True)], axis=1)
        names = np.array([head["field"] for head in self.heads])
        for number in np.argsort(-logs.sum(axis=1), kind="stable"):
            if (text := target.text(self.values(self.seen[number]))) is not None:
                yield text, [float(np.exp(logs[number, names == f.own_name].sum())) for f in target.fields]

    def values(self, choices: NDArray[np.integer]) -> Values:
        """From each head's choice."""
        found: dict[str, Any] = {}
        items: dict[str, list[str]] = {}
        for head, choice in zip(self.heads, choices, strict=True):
            field, value = head["field"], head["values"][choice]
            if head["item"] is not None:
                items.get(field, []).extend([head["item"]] * (value == "true"))
            elif value == LIST:
                found[field] = items[field] = []
            else:
                found[field] = json.loads(value)
        for field, own in items.items():
            found[field] = self._written.get((field, frozenset(own)), list(map(json.loads, own)))
        return found

    @cached_property
    def _written(self) -> dict[tuple[str, frozenset[str]], list[Any]]:
        pairs = ((field, each) for field, lists in self.lists.items() for each in reversed(lists))
        return {(field, frozenset(map(to_json, each))): each for field, each in pairs}


def by_head(margins: NDArray[np.float32], heads: Sequence[LinearHead]) -> list[NDArray[np.float32]]:
    return np.split(margins, np.cumsum([len(head["values"]) for head in heads])[:-1], axis=1)
