"""Teaches a student where one is needed, and tests the answers that no certificate covers."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchgen.cascade import files
from batchgen.cascade.certificates import NO_ANSWER, Certificate, Standing
from batchgen.cascade.features import Texts, trimmed
from batchgen.cascade.promise import Forecast, Promise, forecast, share
from batchgen.cascade.student import Student
from batchgen.cascade.table import Numbers, PromptTable, own_text
from batchgen.cascade.teaching import Teacher, Teaching, doubts
from batchgen.grammar.schema.shapes import to_json
from batchgen.learning.embedder import Embedder
from batchgen.store.keys import Mask
from batchgen.summary import Phase

_LEAST_SAVING = 0.02
_MOST_LABELS = 200  # of a field, in the report


class NoSaving(Exception):
    """Why the model answers every prompt that was still open."""


@dataclass(frozen=True)
class Certifying:
    """All that it does follows from the table, the standing, the model's answers and `generator`."""

    table: PromptTable
    standing: Standing
    teacher: Teacher
    embedder: Embedder
    state: Path
    generator: np.random.Generator
    enter: Callable[[Phase], None]

    def run(
        self,
        new: Mask,
        answered: Mask,
        first_round: int,
        budget: int,
        certificate: Callable[..., Certificate],
    ) -> Certificate:
        """`new` prompts have no answer at all. With a `first_round` of 0 they are left to the model."""
        table, answers, students = self.table, self.standing.answers, dict[int, Student]()
        tested, trained = answers.given & ~self.standing.stands, 0
        promise = Promise(0, budget, self.standing.next_risk)
        if first_round:
            self.enter("teaching")
            teaching = Teaching(table, self.teacher, self.embedder, self.state, self.generator, new, answered)
            found = teaching.run(first_round, promise)
            trained, new = int((new & ~teaching.remaining).sum()), teaching.remaining
            if not tested.any():
                _require_saving(found, int(new.sum()), trained)
            students, tested = teaching.students, tested | new
            del teaching  # with its pool
            self.enter("scoring")
            self._score(students, new)

        # From here on the answers and their order are fixed, and only then is the sample drawn.
        slots = table.by_slot(tested) & ~self.standing.covered
        rows, order = np.flatnonzero(slots.any(axis=1)), self._order(tested)
        promise, end = replace(promise, rows=len(rows)), int(np.isfinite(answers.doubt[order]).sum())
        weights = np.bincount(table.prompt_of[slots], minlength=len(tested))[order]
        found = forecast(promise, answers.doubt[order].astype(np.float64), weights, len(order))
        _require_saving(found, len(order), trained)
        self.enter("testing")
        sample = rows[promise.sample(found.size, self.generator)]
        prompts = np.where(slots[sample], table.prompt_of[sample], -1)
        asked = table.mask(prompts.ravel())
        self.teacher.ask(asked | (table.mask(table.prompt_of[sample].ravel()) & ~table.closed))
        said = dict(
            zip(np.flatnonzero(asked).tolist(), self.teacher.answers(np.flatnonzero(asked)), strict=True)
        )

        positions = np.full(len(tested) + 1, end)  # of the wrong answers
        positions[order[:end]] = np.arange(end)
        for prompt, text in said.items():
            if table.target(table.question_of[prompt]).agree(text, answers.text(prompt)):
                positions[prompt] = end
        cutoff, bound = promise.cutoff(positions[prompts].min(axis=1), end)

        allowed, wrong = table.mask(order[:cutoff]), positions[prompts] < cutoff
        kept = allowed & self._published
        given = allowed & (~asked | kept)  # the sample is the model's, even where it failed
        report = {
            "reason": None if given.any() else "the test found the student wrong too often",
            "trained_prompts": trained,
            "features": _features(students),
            "tested": share(int((~wrong.any(axis=1)).sum()), len(sample), "agreement"),
            "labels": self._by_label(prompts, wrong, said),
        }
        named = table.prompt_of[slots]
        result = certificate(
            risk=promise.risk if len(sample) else 0.0,
            bound=bound,
            report=report,
            texts=answers.texts,
            slot_ids=table.slot_ids[slots],
            keys=table.keys[named],
            answers=np.where(given, answers.numbers, NO_ANSWER)[named],
            doubt=answers.doubt[named],
            chances=answers.chances[named],
            kept=kept[named],
        )
        files.save(result.path(self.state), result)
        for question, student in students.items():
            files.save(table.student_path(self.state, question), student)
        return result

    @property
    def _published(self) -> Mask:
        """The prompts whose student's answer an earlier row has."""
        return self.table.mask(self.table.prompt_of[self.standing.covered])

    def _order(self, tested: Mask) -> Numbers:
        """Earlier rows' answers come first. A prompt saves one call, and risks as many rows as it has."""
        prompts = np.flatnonzero(tested)
        risked = self.standing.answers.doubt[prompts].astype(np.float64) * self.table.slots[prompts]
        return prompts[np.lexsort((risked, ~self._published[prompts], np.isinf(risked)))]

    def _score(self, students: Mapping[int, Student], chosen: Mask) -> None:
        answers = self.standing.answers
        for numbers, prompts in self.table.read(chosen):
            for question, student in students.items():
                places = np.flatnonzero(self.table.question_of[numbers] == question)
                if not (own := [prompts[place] for place in places]):
                    continue
                texts = Texts([trimmed(own_text(each), student.ends) for each in own], self.embedder)
                guesses = student.guess(texts, self.table.target(question))
                doubt = doubts(student, guesses)
                for place, (prompt, text) in enumerate(zip(own, guesses.answers, strict=True)):
                    if (check := prompt.question.check) and text is not None and check(text, prompt.rows):
                        doubt[place] = np.inf
                answers.put(numbers[places], answers.number(guesses.answers), doubt, guesses.chances)
            self.teacher.watch()

    def _by_label(
        self, prompts: NDArray[np.int32], wrong: Mask, said: Mapping[int, str | None]
    ) -> dict[str, dict[str, Any]]:
        """Of the tested rows to which the model gave each label, how many the cascade would give it too."""
        report = {}
        for question, target in enumerate(self.table.targets):
            if target is None:
                continue
            pairs = [
                (target.values(text), target.values(self.standing.answers.text(p) or text if bad else text))
                for p, bad in zip(prompts[:, question].tolist(), wrong[:, question], strict=True)
                if (text := said.get(p)) is not None
            ]
            for field in target.fields:
                rows, right = Counter(dict.fromkeys(map(_name, field.labels or ()), 0)), Counter[str]()
                for theirs, ours in pairs:
                    rows.update(names := _names(theirs[field.own_name]))
                    right.update(set(names) & set(_names(ours[field.own_name])))
                counts = rows.most_common(_MOST_LABELS)
                report[field.name] = {name: share(right[name], count, "agreement") for name, count in counts}
        return report


def _require_saving(found: Forecast, prompts: int, trained: int) -> None:
    if prompts - found.cost <= _LEAST_SAVING * prompts:
        taught = f"after learning from {trained:,} answers, " if trained else ""
        raise NoSaving(f"{taught}the student could be trusted with too few rows to pay for testing it")


def _features(students: Mapping[int, Student]) -> str | None:
    if not students:
        return None
    return "n-grams and embeddings" if any(each.embedder for each in students.values()) else "n-grams"


def _names(value: object) -> list[str]:
    return list(dict.fromkeys(map(_name, value if isinstance(value, list) else [value])))


def _name(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)
