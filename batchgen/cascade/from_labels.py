"""A student that the labels alone teach, and that answers every row."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from batchgen.cascade import files
from batchgen.cascade.features import MOST_CHARACTERS, Texts, fixed_ends, trimmed
from batchgen.cascade.promise import share
from batchgen.cascade.student import Guesses, Student
from batchgen.cascade.targets import Target
from batchgen.cascade.training import Trained, TrainingRow, train
from batchgen.errors import JobError
from batchgen.io.sources.source import UNREADABLE
from batchgen.learning.embedder import Embedder
from batchgen.learning.labels import LabelledRows
from batchgen.questions.checks import Check, Row
from batchgen.questions.prompter import Labels, unrenderable

log = logging.getLogger(__name__)

_MOST_EXAMPLES, _MOST_CHARACTERS = 200_000, 24 << 20
# With fewer held-out mistakes than this, embeddings could not show that they do better.
_LEAST_MISTAKES = 20

Slot = dict[str, Any]  # some of the columns of a worksheet's answers


@dataclass(frozen=True)
class LabelsStudent:
    """One question's."""

    student: Student
    target: Target
    labels: LabelledRows
    check: Check | None
    embedder: Embedder
    skip_empty: bool
    unreadable: bool  # whether the source says which rows it could not read

    def answer(self, rows: Sequence[Row]) -> list[Slot]:
        slots: list[Slot] = []
        texts: dict[int, str] = {}
        for number, row in enumerate(rows):
            label = self.labels.label(row)
            slots.append({"status": "ok", "label": label and label.text})
            if label and label.whole:
                continue
            if self.unreadable and (problem := row[UNREADABLE.name]):
                slots[-1] |= {"status": "error", "error": problem}
                continue
            if skipped := self.labels.wording.skipped(row, empty_too=self.skip_empty):
                slots[-1] |= {"status": "skipped", "error": skipped.reason}
                continue
            try:
                texts[number] = trimmed(self.labels.wording.render(row), self.student.ends)
            except Exception as error:  # a template runs the user's expressions on the row's values
                slots[-1] |= {"status": "error", "error": unrenderable(error)}
        if texts:
            guesses = self.student.guess(Texts(list(texts.values()), self.embedder), self.target)
            for place, number in enumerate(texts):
                slots[number] |= {"by_student": True, **self._accepted(guesses, place, rows[number])}
        return slots

    def _accepted(self, guesses: Guesses, place: int, row: Row) -> Slot:
        """There is no model to turn to, so the likeliest answer that passes is given."""
        best, first = [(guesses.answers[place], guesses.chances[place].tolist())], None
        cells = [{column: row[column] for column in self.labels.wording.columns}]
        for text, chances in chain(best, self.student.alternatives(guesses, place, self.target)):
            if text is not None:
                if not (rejection := self.check and self.check(text, cells)):
                    return {"text": text, "confidence": chances}
                first = first or rejection.error
        return {"status": "error", "error": first or "the student's values are not valid together"}


def taught_by(
    labels: LabelledRows,
    target: Target,
    embedder: Embedder,
    state: Path,
    watch: Callable[[], None],
    *,
    reuse: bool,
    keep: bool,
) -> Student:
    """The same labels give the same student, so it is trained once and kept in the state."""
    examples = list(labelled_examples(labels, target, _MOST_EXAMPLES, _MOST_CHARACTERS))
    for field in target.fields:
        if not any(field.own_name in each.values for each in examples):
            raise JobError(
                f"no row has a label for `{field.name}`, so a student cannot learn it. Add some, or remove "
                "the field."
            )
    digest = hashlib.sha256(json.dumps(examples).encode()).hexdigest()
    path = files.student_path(state, [target.format.fingerprint, target.fields[0].question])
    stored = files.load(path, Student) if reuse else None
    is_current = stored and stored.report.get("labels") == digest
    if stored and is_current and (stored.embedder is None or stored.embedder == embedder.identity):
        return stored
    ends = fixed_ends([each.text for each in examples]) if len(examples) > 1 else ("", "")
    trained = train(target, examples, ends, embedder, watch, embedded=False)
    if trained.wrong.sum() >= _LEAST_MISTAKES:
        try:
            embedded = train(target, examples, ends, embedder, watch, embedded=True)
        except JobError as error:
            log.warning("The student goes without embeddings. %s", error)
        else:
            trained = embedded if _is_better(embedded, trained) else trained
    student = replace(trained.student, report={"labels": digest, **_report(trained, target, len(examples))})
    if keep:
        files.save(path, student)
    return student


def labelled_examples(
    labels: Labels | None, target: Target, most: int, characters: int
) -> Iterator[TrainingRow]:
    """Their order is that of a hash, so the first are a random sample."""
    if not isinstance(labels, LabelledRows):
        return
    for row in labels.with_cells[:most]:
        text = labels.asked(row)
        if (characters := characters - min(len(text), MOST_CHARACTERS)) < 0:
            return
        yield TrainingRow(text, target.label_values(row.label))


def _is_better(one: Trained, other: Trained) -> bool:
    """By more than the standard error of the difference, on the same held-out rows."""
    won, lost = int((other.wrong & ~one.wrong).sum()), int((one.wrong & ~other.wrong).sum())
    return bool(won - lost > np.sqrt(won + lost))


def _report(trained: Trained, target: Target, examples: int) -> dict[str, Any]:
    return {
        "trained_rows": examples,
        "embedded": trained.student.embedder is not None,
        "fields": {
            field.own_name: share(int(np.nansum(right)), int(np.isfinite(right).sum()), "accuracy")
            for field, right in zip(target.fields, trained.right.T, strict=True)
        },
        "held_out": share(int((~trained.wrong).sum()), len(trained.wrong), "accuracy"),
    }
