"""Decides which prompts to run, and in which order. A slot is one question about one output row."""

import logging
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import pyarrow as pa

from batchgen.answering.answerer import Answered, Prompt
from batchgen.cascade.cascade import Cascade
from batchgen.engine.pages import common_length
from batchgen.engine.settings import Demand
from batchgen.io.sources.source import Source
from batchgen.pipeline.rechecking import Verdicts, recheck
from batchgen.pipeline.state import State
from batchgen.prompts.cells import rows_of
from batchgen.questions.checks import Check, Rejection, Row
from batchgen.questions.fitting import Fitted, split_keyed
from batchgen.questions.prompter import Prompter, RowPrompt
from batchgen.questions.question import Question
from batchgen.store.answers import AnswerStore, StoredAnswer
from batchgen.store.keys import Mask
from batchgen.store.worksheet import Counts, Slot, Worksheet

log = logging.getLogger(__name__)

_NAMED_PROBLEMS = 3
_REASON_TOKENS = 2048  # at most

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
    rejections: Mapping[bytes, Rejection]  # of stored answers, by key
    cascade: Cascade | None = None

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

    def chosen(self, prompts: Mask) -> Iterator[Prompt]:
        return self._prompts(self.sheet.chosen(prompts))

    def answers(self, store: AnswerStore) -> Iterator[pa.RecordBatch]:
        """Each slot's, in order."""
        stored = self.sheet.answers(store)
        return self.cascade.fill(stored) if self.cascade else stored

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
        key, (question, text) = entry["key"], self.lookup(entry["question"], entry["text"])
        text, cells = split_keyed(question, text)
        prompt = Prompt(key, question, text, entry["sample"], entry["slots"], cells=cells)
        if not question.check:
            return prompt
        rows = [entry["row"], *sorted(self.sheet.other_rows.get(key, ()))] if entry["row"] else []
        rejection = self.rejections.get(key)  # the stored answer was the first attempt
        return replace(
            prompt, attempt=int(bool(rejection)), rejection=rejection, rows=list(map(pickle.loads, rows))
        )


class Planner:
    """Takes every slot in output order, and then gives the schedule."""

    def __init__(
        self,
        sheet: Worksheet,
        state: State,
        *,
        retry_errors: bool = False,
        on_rows: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.outcomes = Counter[str]()  # of the slots that are cut, or have no prompt
        self.problems: dict[int, str] = {}  # the first few rows that fail or are cut, with their reasons
        self.empty = 0  # output rows that are asked about although their cells say nothing
        self._sheet = sheet
        self._state = state
        self._retry_errors = retry_errors
        self.on_rows = on_rows  # told of each batch of output rows that has been read
        self._longest = 0  # tokens in a prompt and its answer, at most

    def add(
        self,
        question: Question,
        prompt: RowPrompt,
        number: int = 0,
        sample: int = 0,
        ending: str = "",
        row: Row | None = None,
    ) -> None:
        """`number` and `ending`, which follows the text on the worksheet, lead back to `question`."""
        outcome, label = prompt
        if outcome is None:
            self.outcomes["labelled"] += 1
            slot = Slot(None, number, sample, None, "ok", label=label)
        elif isinstance(outcome, Fitted):
            self.outcomes["cut"] += bool(outcome.cut)
            self._longest = max(self._longest, outcome.most_tokens + question.compiled.most_output)
            key, status = question.key(outcome.keyed, sample), "truncated" if outcome.cut else None
            cells = None if row is None else pickle.dumps(row)
            slot = Slot(key, number, sample, outcome.keyed + ending, status, outcome.cut, None, cells, label)
        elif outcome.kind == "skipped":
            self.outcomes["skipped"] += 1
            slot = Slot(None, number, sample, None, "skipped", outcome.reason, label=label)
        else:  # it is stored like an answer, so that only the first run counts it against `max_error_rate`
            self.outcomes[outcome.kind] += 1
            key = question.failure_key(outcome.evidence)
            slot = Slot(key, number, 0, "", failure=outcome.reason, label=label)
        self._sheet.add(slot)

    def schedule(
        self, lookup: Lookup, checks: Sequence[Check | None] = (None,), shared_tokens: int = 0
    ) -> Schedule:
        """`checks` has an entry for each of a row's slots."""
        state, sheet, verdicts = self._state, self._sheet, Verdicts()
        counts = sheet.prepare(
            state.store, fresh=state.fresh, retry_errors=self._retry_errors, since=state.since
        )
        if any(checks) and not state.fresh:
            verdicts = recheck(sheet.stored(state.store, state.since), checks, lambda: self.on_rows(0))
            counts = sheet.revise(verdicts.failed, () if self._retry_errors else verdicts.standing)
        # A rejected answer is shown to the model again, with the reason.
        longest = 2 * self._longest + _REASON_TOKENS if any(checks) else self._longest
        demand = Demand(counts.pending, min(longest, state.model.context_length), shared_tokens)
        return Schedule(sheet, counts, len(checks), demand, lookup, verdicts.failed)

    def warn_of_empty_rows(self) -> None:
        if self.empty:
            log.warning(
                "In %s every column that the prompt uses is empty or only white space, so the model may "
                "invent an answer. Set `skip_empty: true` to skip such rows.",
                f"{self.empty:,} row{'s' * (self.empty != 1)}",
            )

    def schedule_table(self, source: Source, prompters: Sequence[Prompter], samples: int) -> Schedule:
        """One slot for each sample of each question."""
        columns, count = dict.fromkeys(name for each in prompters for name in each.columns), 0
        for batch in source.batches(list(columns)):
            rows = list(rows_of(batch))
            for row, *prompts in zip(rows, *(each.prompts(rows) for each in prompters), strict=True):
                count += 1
                for each, prompt in zip(prompters, prompts, strict=True):
                    if prompt.outcome and not each.skip_empty and each.is_empty(row):
                        self.empty += samples
                        break
                for sample in range(samples):
                    for number, (each, prompt) in enumerate(zip(prompters, prompts, strict=True)):
                        self.add(each.question, prompt, number, sample, row=each.for_check(row))
                        if len(self.problems) < _NAMED_PROBLEMS and prompt.outcome and prompt.outcome.problem:
                            self.problems.setdefault(count, prompt.outcome.problem)
            self.on_rows(batch.num_rows * samples)
        first, *others = (each.question.compiled.shared for each in prompters)
        shared = min([len(first), *(common_length(first, other) for other in others)])
        checks = [each.question.check for each in prompters]
        return self.schedule(lambda number, text: (prompters[number].question, text), checks, shared)
