"""The record of each test with the student's answers that it allowed, and which of those stand today."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchgen.cascade import files
from batchgen.cascade.table import Numbers, PromptTable
from batchgen.job.sections import CascadeSpec
from batchgen.store.keys import Keys, Mask, find

NO_ANSWER = -1
FIRST_SHARE = 0.8  # of the risk. The rest is kept for the rows that a table gains


@dataclass(frozen=True, eq=False)
class Certificate:
    """But for a chance of `risk`, its answers make at most `bound` rows wrong. Arrays are by slot."""

    written: int
    terms: Sequence[float]  # the job's `agreement` and `risk`
    risk: float
    bound: int
    report: dict[str, Any]
    texts: Sequence[str]
    slot_ids: NDArray[np.uint64]
    keys: Keys
    answers: NDArray[np.int32]  # positions in `texts`, or NO_ANSWER for what was left to the model
    doubt: NDArray[np.float32]
    chances: NDArray[np.float32]
    kept: Mask  # an earlier row has the answer, so it stands although the test asked the model

    def path(self, state: Path) -> Path:
        return state / files.FOLDER / f"test-{self.written:020d}.npz"


class StudentAnswers:
    """By prompt. They are kept apart from the model's, and so can never be taken for them."""

    def __init__(self, table: PromptTable) -> None:
        count = len(table.keys)
        wanted = (len(p.question.format.fields) for p in table.prompters if p.question.spec.confidence)
        self.texts: list[str] = []
        self.numbers = np.full(count, NO_ANSWER, np.int32)  # positions in `texts`
        self.doubt = np.full(count, np.inf, np.float32)
        self.chances = np.zeros((count, max(wanted, default=0)), np.float32)
        self._numbers: dict[str, int] = {}

    @property
    def given(self) -> Mask:
        return np.asarray(self.numbers != NO_ANSWER)

    def text(self, prompt: int) -> str | None:
        return None if self.numbers[prompt] == NO_ANSWER else self.texts[self.numbers[prompt]]

    def number(self, texts: Sequence[str | None]) -> NDArray[np.int32]:
        for text in dict.fromkeys(texts):
            if text is not None and self._numbers.setdefault(text, len(self.texts)) == len(self.texts):
                self.texts.append(text)
        return np.array([NO_ANSWER if text is None else self._numbers[text] for text in texts], np.int32)

    def put(
        self, prompts: Numbers, numbers: NDArray[np.int32], doubt: NDArray[Any], chances: NDArray[Any]
    ) -> None:
        width = min(chances.shape[1], self.chances.shape[1])
        self.numbers[prompts], self.doubt[prompts] = numbers, doubt
        self.chances[prompts, :width] = chances[:, :width]


class Standing:
    """What the certificates say about a table. `unanswered` are the prompts with no answer of the model's."""

    def __init__(
        self, table: PromptTable, spec: CascadeSpec, certificates: Sequence[Certificate], unanswered: Mask
    ) -> None:
        self.answers = StudentAnswers(table)
        self.left = np.zeros(len(table.keys), np.bool_)  # to the model, by a test on the same terms
        self.covered = np.zeros(table.prompt_of.shape, np.bool_)  # the slots that a bound holds for
        self.bound = 0
        self.budget = allowed_wrong(spec, len(table.prompt_of))
        self._table, self._spec = table, spec
        self._risks: list[float] = []
        self._adopt(certificates, unanswered)
        self._recheck()
        for each in certificates:
            if sum(self._risks) + each.risk > spec.risk * (
                1 - (1 - FIRST_SHARE) / (2 * len(self._risks) + 2)
            ):
                break  # they were tested under a larger `risk`
            self._risks.append(each.risk)
            self._cover(each)

    @property
    def stands(self) -> Mask:
        """The prompts that the student answers: those whose every slot is covered."""
        return self.answers.given & ~self._table.mask(self._table.prompt_of[~self.covered])

    @property
    def next_risk(self) -> float:
        """However many tests there are, their risks add up to less than the job's."""
        tests = np.count_nonzero(self._risks)
        return float((self._spec.risk - sum(self._risks)) * (1 / (tests + 1) if tests else FIRST_SHARE))

    def _adopt(self, certificates: Sequence[Certificate], unanswered: Mask) -> None:
        """The latest that names a prompt decides it."""
        answers, undecided = self.answers, self._table.closed.copy()
        for each in certificates:
            entries, prompts, numbers = self._entries(each)
            own = undecided[prompts] & (unanswered[prompts] | each.kept[entries])
            undecided[prompts] = False
            answers.put(prompts[own], numbers[own], each.doubt[entries[own]], each.chances[entries[own]])
            if list(each.terms) == self._spec.terms:
                self.left[prompts[own & (numbers == NO_ANSWER)]] = True

    def _recheck(self) -> None:
        table = self._table
        checked = np.array([each.question.check is not None for each in table.prompters])[table.question_of]
        for numbers, prompts in table.read(self.answers.given & checked):
            for number, prompt in zip(numbers.tolist(), prompts, strict=True):
                check, text = prompt.question.check, self.answers.text(number)
                if check and text is not None and check(text, prompt.rows):
                    self.answers.numbers[number], self.left[number] = NO_ANSWER, True

    def _cover(self, certificate: Certificate) -> None:
        entries, prompts, numbers = self._entries(certificate)
        same = (numbers != NO_ANSWER) & (numbers == self.answers.numbers[prompts])
        slots = np.isin(self._table.slot_ids, certificate.slot_ids[entries[same]]) & ~self.covered
        # Of a table that has shrunk, the rows that remain may hold all the wrong ones.
        bound = min(certificate.bound, int(np.count_nonzero(slots.any(axis=1))))
        if self.bound + bound <= self.budget:
            self.bound, self.covered = self.bound + bound, self.covered | slots

    def _entries(self, certificate: Certificate) -> tuple[Numbers, Numbers, NDArray[np.int32]]:
        """Those whose prompt the table has, with that prompt, and their answer's number."""
        found, prompts = find(self._table.keys, certificate.keys)
        numbers = self.answers.number([*certificate.texts, None])
        return np.flatnonzero(found), prompts, numbers[certificate.answers[found]]


def allowed_wrong(spec: CascadeSpec, rows: int) -> int:
    return math.floor((1 - Fraction(str(spec.terms[0]))) * rows)


def read_certificates(state: Path, keys: Keys) -> list[Certificate]:
    """Those that name any of the sorted `keys`, the latest first."""
    paths = sorted((state / files.FOLDER).glob("test-*.npz"), reverse=True)
    found = (files.load(path, Certificate) for path in paths)
    return [each for each in found if each and find(keys, each.keys)[0].any()]
