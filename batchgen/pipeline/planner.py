"""Decides which prompts to run, and in which order. A slot is one question about one output row."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import pyarrow as pa

from batchgen.answering.answerer import Answered, Prompt
from batchgen.engine.pages import common_length
from batchgen.engine.settings import Demand
from batchgen.io.sources.source import Source
from batchgen.pipeline.state import State
from batchgen.prompts.cells import rows_of
from batchgen.questions.fitting import Fitted, Unfit
from batchgen.questions.prompter import Prompter
from batchgen.questions.question import Question
from batchgen.store.answers import StoredAnswer
from batchgen.store.worksheet import Counts, Slot, Worksheet

_NAMED_PROBLEMS = 3

# From a slot's question number and its text on the worksheet, to its question and the prompt's text.
Lookup = Callable[[int, str], tuple[Question, str]]


@dataclass(frozen=True)
class Schedule:
    """Every row's prompts, set against the store."""

    sheet: Worksheet
    counts: Counts
    slots_per_row: int
    demand: Demand
    lookup: Lookup

    @property
    def rows(self) -> int:
        return self.counts.slots // self.slots_per_row

    @property
    def answered_slots(self) -> int:
        return self.counts.slots - self.counts.keyed + self.counts.stored

    def pending(self) -> Iterator[Prompt]:
        return self._prompts(self.sheet.pending())

    def distinct(self) -> Iterator[Prompt]:
        return self._prompts(self.sheet.distinct())

    def failures(self) -> Iterator[list[Answered]]:
        """The errors of the rows that have no prompt, and whose failure is not stored yet."""
        # They have no text, and so are sorted first.
        for batch in takewhile(lambda batch: not batch["text"][0].as_py(), self.sheet.pending()):
            yield [
                Answered(self._prompt(entry), StoredAnswer.failure(entry["key"], entry["failure"]))
                for entry in batch.filter(batch["failure"].is_valid()).to_pylist()
            ]

    def _prompts(self, batches: Iterator[pa.RecordBatch]) -> Iterator[Prompt]:
        entries = (entry for batch in batches for entry in batch.to_pylist())
        return (self._prompt(entry) for entry in entries if entry["failure"] is None)

    def _prompt(self, entry: dict[str, Any]) -> Prompt:
        return Prompt(
            entry["key"], *self.lookup(entry["question"], entry["text"]), entry["sample"], entry["slots"]
        )


class Planner:
    """Takes every slot in output order, and then gives the schedule."""

    def __init__(self, sheet: Worksheet, state: State, *, retry_errors: bool = False) -> None:
        self.outcomes = Counter[str]()  # of the slots that are cut, or have no prompt
        self.problems: dict[int, str] = {}  # the first few rows that fail or are cut, with their reasons
        self._sheet = sheet
        self._state = state
        self._retry_errors = retry_errors
        self._longest = 0  # tokens in a prompt and its answer, at most

    def add(
        self, question: Question, outcome: Fitted | Unfit, number: int = 0, sample: int = 0, ending: str = ""
    ) -> None:
        """`number` and `ending`, which follows the text on the worksheet, lead back to `question`."""
        if isinstance(outcome, Fitted):
            length = outcome.most_tokens + question.compiled.most_output
            self._longest = max(self._longest, min(length, question.model.config.context_length))
            status = "truncated" if outcome.cut else None
            key = question.key(outcome.text, sample)
            self._sheet.add(Slot(key, number, sample, outcome.text + ending, status, outcome.cut))
            self.outcomes["cut"] += bool(outcome.cut)
            return
        self.outcomes[outcome.kind] += 1
        if outcome.kind == "skipped":
            self._sheet.add(Slot(None, number, sample, None, "skipped", outcome.reason))
        else:  # it is stored like an answer, so that only the first run counts it against `max_error_rate`
            self._sheet.add(
                Slot(question.failure_key(outcome.evidence), number, 0, "", failure=outcome.reason)
            )

    def schedule(self, lookup: Lookup, slots_per_row: int = 1, shared_tokens: int = 0) -> Schedule:
        state = self._state
        counts = self._sheet.prepare(
            state.store, fresh=state.fresh, retry_errors=self._retry_errors, since=state.since
        )
        demand = Demand(counts.pending, self._longest, shared_tokens)
        return Schedule(self._sheet, counts, slots_per_row, demand, lookup)

    def schedule_table(
        self, source: Source, prompters: Sequence[Prompter], samples: int, on_rows: Callable[[int], None]
    ) -> Schedule:
        """One slot for each sample of each question."""
        columns, rows = dict.fromkeys(name for each in prompters for name in each.wording.columns), 0
        for batch in source.batches(list(columns)):
            for row in rows_of(batch):
                rows += 1
                outcomes = [each.prompt(row) for each in prompters]
                for sample in range(samples):
                    for number, outcome in enumerate(outcomes):
                        self.add(prompters[number].question, outcome, number, sample)
                        if len(self.problems) < _NAMED_PROBLEMS and outcome.problem:
                            self.problems.setdefault(rows, outcome.problem)
            on_rows(batch.num_rows * samples)
        first, *others = (each.question.compiled.encoder.shared for each in prompters)
        shared = min([len(first), *(common_length(first, other) for other in others)])
        return self.schedule(lambda number, text: (prompters[number].question, text), len(prompters), shared)
