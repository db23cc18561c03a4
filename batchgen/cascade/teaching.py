"""Has the model answer rounds of prompts, and trains on them for as long as that is likely to pay."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from batchgen.cascade import files
from batchgen.cascade.features import MOST_CHARACTERS, Texts, fixed_ends, trimmed
from batchgen.cascade.from_labels import labelled_examples
from batchgen.cascade.promise import Forecast, Promise, forecast
from batchgen.cascade.student import Floats, Guesses, Student
from batchgen.cascade.table import Numbers, PromptTable, own_text
from batchgen.cascade.training import Trained, TrainingRow, measured, train
from batchgen.errors import JobError
from batchgen.learning.embedder import Embedder
from batchgen.store.keys import Mask

log = logging.getLogger(__name__)

_MOST_EXAMPLES = 20_000  # for a question, from each of the labels, earlier answers and this run
_POOL_PROMPTS = 40_000  # the rounds choose among these
_HELD_CHARACTERS = 6 << 20  # in the pool, and in each kind of example
_SMALLEST_ROUND = 50
_MOST_DOUBT = 0.5
_EMBED_FROM = 600  # examples; fewer cannot show whether embeddings pay
# Seconds on one core, as is `Teacher.seconds`. They are fixed, so that no choice depends on a clock.
_EMBEDDER_LOAD, _EMBEDDER_CHARACTER = 10.0, 6e-5


@dataclass(frozen=True)
class Teacher:
    ask: Callable[[Mask], None]  # has the model answer those of the prompts that it has not
    answers: Callable[[Numbers], list[str | None]]  # the stored ones; None for a failure
    seconds: Callable[[float], float]  # roughly, for a prompt with this many characters of its own
    watch: Callable[[], None]  # may raise to stop


@dataclass
class _Subject:
    """One question's examples and student."""

    pool: Numbers  # positions in the pool
    texts: list[str]  # of those
    ends: Sequence[str]
    earlier: list[TrainingRow]
    stored: Student | None
    asked: list[TrainingRow] = field(default_factory=list)
    trained: Trained | None = None
    embedded: bool = False
    features: dict[tuple[str, ...], Texts] = field(default_factory=dict)  # of the pool, by a student's ends


class Teaching:
    """`new` are the prompts to be answered, and `answered` those whose answer the model gave before."""

    def __init__(
        self,
        table: PromptTable,
        teacher: Teacher,
        embedder: Embedder,
        state: Path,
        generator: np.random.Generator,
        new: Mask,
        answered: Mask,
    ) -> None:
        self.remaining = new.copy()
        self._table, self._teacher, self._embedder, self._generator = table, teacher, embedder, generator
        # The order of a shuffled table, so that a prompt with many rows tends to be asked early.
        rows = generator.permutation(np.flatnonzero(table.by_slot(new).any(axis=1)))
        prompts, first = np.unique(table.prompt_of[rows].ravel(), return_index=True)
        first = np.sort(first[np.append(new, False)[prompts]])
        texts = self._texts(table.prompt_of[rows].ravel()[first[:_POOL_PROMPTS]].astype(np.intp))
        self._pool = np.array(list(texts), np.intp)
        self._rows = rows[first[: len(texts)] // len(table.targets)]
        self._doubt, self._novelty = np.full(len(texts), np.inf), np.zeros(len(texts))
        self._subjects: dict[int, _Subject] = {}
        for question in np.unique(table.question_of[self._pool]).tolist():
            pool = np.flatnonzero(table.question_of[self._pool] == question)
            own = [texts[number] for number in self._pool[pool].tolist()]
            earlier = self._earlier(question, answered & (table.question_of == question))
            stored = files.load(table.student_path(state, question), Student)
            self._subjects[question] = _Subject(pool, own, fixed_ends(own), earlier, stored)

    @property
    def students(self) -> dict[int, Student]:
        return {number: each.trained.student for number, each in self._subjects.items() if each.trained}

    def run(self, first_round: int, promise: Promise) -> Forecast:
        """The first round is random. Later ones take what would probably go to the model anyway."""
        total, best, stalls, may_embed = int(self.remaining.sum()), np.inf, 0, True
        chosen = np.arange(min(first_round * len(self._subjects), len(self._pool)))
        for round_ in range(1, 100):
            self._ask(chosen)
            for question in self._subjects:
                self._train(question)
            found, asked = self._forecast(promise), total - int(self.remaining.sum())
            gain, best = best - asked - found.cost, min(best, asked + found.cost)
            stalls = 0 if gain > min(0.01 * total, 0.1 * found.cost) else stalls + 1
            unasked = np.flatnonzero(self.remaining[self._pool])
            unsure = int(found.rest * len(unasked) / max(total - asked, 1))
            size = min(max(min(unsure // 2, asked), _SMALLEST_ROUND), len(unasked) // 3)
            is_last = (
                stalls == 2
                or size < _SMALLEST_ROUND
                or (round_ > 1 and found.rest < _SMALLEST_ROUND)
                or any(self._is_full(each.asked) for each in self._subjects.values())
            )
            if may_embed and (is_last or asked >= _EMBED_FROM * len(self._subjects)):
                may_embed = False
                if self._try_embeddings(promise, found):
                    found = self._forecast(promise)
            if is_last:
                break
            chosen = self._next_round(unasked, size, unsure)
        return found

    def _next_round(self, unasked: Numbers, size: int, unsure: int) -> Numbers:
        """Mostly the least sure. Rows unlike any example may have a label that no example has."""
        doubtful = unasked[np.argsort(-self._risked(unasked), kind="stable")]
        novel = unasked[np.argsort(-self._novelty[unasked], kind="stable")][
            : max(size // 8, _SMALLEST_ROUND // 2)
        ]
        size -= len(novel)
        among = doubtful[: max(size, min(unsure, 2 * size))]
        return np.union1d(novel, self._generator.choice(among, size, replace=False))

    def _ask(self, chosen: Numbers) -> None:
        """With the rest of each one's row, since a row's questions share their start."""
        wanted = self._table.mask(self._table.prompt_of[self._rows[chosen]].ravel())
        wanted &= self.remaining | ~self._table.closed
        self._teacher.ask(wanted)
        self.remaining &= ~wanted
        for question, subject in self._subjects.items():
            own = np.flatnonzero(wanted[self._pool[subject.pool]])
            texts = [subject.texts[each] for each in own]
            subject.asked += self._examples(question, self._pool[subject.pool[own]], texts)

    def _train(self, question: int) -> None:
        """A student from an earlier run goes on for as long as it does better than a new one."""
        subject, target = self._subjects[question], self._table.target(question)
        if not subject.asked:
            return
        options = [self._fit(question, embedded=subject.embedded)]
        if (old := subject.stored) and (old.embedder is None or old.embedder == self._embedder_identity()):
            texts = Texts([trimmed(each.text, old.ends) for each in subject.asked], self._embedder)
            options.append(measured(old, old.guess(texts, target), subject.asked, target))
        self._adopt(question, min(options, key=lambda each: each.wrong.mean()))

    def _fit(self, question: int, *, embedded: bool) -> Trained:
        subject, target, watch = self._subjects[question], self._table.target(question), self._teacher.watch
        examples = [*subject.earlier, *subject.asked]
        return train(target, examples, subject.ends, self._embedder, watch, embedded=embedded)

    def _adopt(self, question: int, trained: Trained) -> None:
        subject, student = self._subjects[question], trained.student
        if (ends := tuple(student.ends)) not in subject.features:
            subject.features[ends] = Texts([trimmed(text, ends) for text in subject.texts], self._embedder)
        subject.trained, texts = trained, subject.features[ends]
        self._doubt[subject.pool] = doubts(student, student.guess(texts, self._table.target(question)))
        self._novelty[subject.pool] = texts.novelty(student.columns)

    def _risked(self, pool: Numbers) -> Floats:
        return np.asarray(self._doubt[pool] * self._table.slots[self._pool[pool]])

    def _forecast(self, promise: Promise) -> Forecast:
        pool = np.flatnonzero(self.remaining[self._pool])
        pool = pool[np.argsort(self._risked(pool), kind="stable")]
        slots, prompts = self._table.slots[self._pool[pool]], int(self.remaining.sum())
        return forecast(replace(promise, rows=self._open_rows()), self._doubt[pool], slots, prompts)

    def _open_rows(self) -> int:
        return max(1, int(self._table.by_slot(self.remaining).any(axis=1).sum()))

    def _try_embeddings(self, promise: Promise, found: Forecast) -> bool:
        """Only when the trial is cheap beside the run, and held-out rows show a gain above the cost."""
        adopted, prompts = False, int(self.remaining.sum())
        promise = Promise(prompts, promise.budget * prompts // self._open_rows(), promise.risk)
        for question, subject in self._subjects.items():
            if subject.trained is None or subject.trained.student.embedder:
                continue
            length = float(np.mean([len(trimmed(text, subject.ends)) for text in subject.texts]))
            saved, spent = self._teacher.seconds(length), _EMBEDDER_CHARACTER * length
            trial = _EMBEDDER_LOAD + spent * (len(subject.earlier) + len(subject.asked))
            if trial > 0.03 * prompts * saved or trial + spent * prompts > found.rest * saved / 2:
                continue
            try:
                embedded = self._fit(question, embedded=True)
            except JobError as error:
                log.warning("The student goes without embeddings. %s", error)
                break
            before, after = (_held_out_cost(each, promise, prompts) for each in (subject.trained, embedded))
            # Held-out rows are mostly the hard ones, so only the proportion carries over to the table.
            if found.cost * (1 - after / before) * saved > 2 * spent * prompts:
                self._adopt(question, embedded)
                adopted = subject.embedded = True
        return adopted

    def _embedder_identity(self) -> str | None:
        try:
            return self._embedder.identity
        except JobError:
            return None

    def _earlier(self, question: int, answered: Mask) -> list[TrainingRow]:
        """Neither kind judges the student: labels may differ from the model, and old rows from new ones."""
        numbers = self._generator.permutation(np.flatnonzero(answered))[:_MOST_EXAMPLES]
        texts = self._texts(numbers)
        examples = list(self._examples(question, np.array(list(texts), np.intp), texts.values()))
        labels, target = self._table.prompters[question].labels, self._table.target(question)
        examples += labelled_examples(labels, target, _MOST_EXAMPLES, _HELD_CHARACTERS)
        return [each._replace(judges=False) for each in examples]

    def _examples(self, question: int, numbers: Numbers, texts: Iterable[str]) -> Iterator[TrainingRow]:
        target = self._table.target(question)
        for text, answer in zip(texts, self._teacher.answers(numbers), strict=True):
            if answer is not None:
                yield TrainingRow(text, target.values(answer))

    def _texts(self, numbers: Numbers) -> dict[int, str]:
        """Of as many of the first as may be held, in their order."""
        texts: dict[int, str] = {}
        while len(texts) < len(numbers) and (room := _HELD_CHARACTERS - sum(map(len, texts.values()))) > 0:
            usual = (_HELD_CHARACTERS - room) / len(texts) if texts else MOST_CHARACTERS
            some = numbers[len(texts) : len(texts) + max(_SMALLEST_ROUND, int(room / max(usual, 1)))]
            found = {
                number: own_text(prompt)
                for read, prompts in self._table.read(self._table.mask(some))
                for number, prompt in zip(read.tolist(), prompts, strict=True)
            }
            texts |= {number: found[number] for number in some.tolist()}
            self._teacher.watch()
        return texts

    @staticmethod
    def _is_full(examples: Sequence[TrainingRow]) -> bool:
        return len(examples) > _MOST_EXAMPLES // 2


def doubts(student: Student, guesses: Guesses) -> Floats:
    """Infinite for what goes to the model whatever the test shows."""
    doubt = student.doubt(guesses.sureness)
    invalid = np.array([text is None for text in guesses.answers])
    return np.where(invalid | guesses.suspect | (doubt > _MOST_DOUBT), np.inf, doubt)


def _held_out_cost(trained: Trained, promise: Promise, prompts: int) -> float:
    doubt = np.sort(trained.student.doubt(trained.sureness))
    return max(1.0, forecast(promise, doubt, np.ones(len(doubt), np.int64), prompts).cost)
