"""Decides which prompts to run, and in which order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from batchgen.answering.local import Prompt
from batchgen.engine.pages import common_length
from batchgen.engine.settings import Demand
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.pipeline.calibration import calibrated
from batchgen.prompts.cells import rows_of
from batchgen.questions.binding import Ask, Row
from batchgen.questions.fitting import SKIPPED, Fitted, Unfit, fit_row
from batchgen.store.answers import AnswerStore
from batchgen.store.worksheet import SLOT_SCHEMA, Counts, Worksheet

# Rendered prompts can be far larger than their rows, so they go to the worksheet by size.
_BUFFER_CHARACTERS = 8 << 20
_BUFFER_SLOTS = 16_384

Slot = tuple[bytes | None, int, int, str | None, str | None, str | None]  # as in SLOT_SCHEMA


@dataclass(frozen=True)
class Schedule:
    """Every row's prompts, set against the store."""

    asks: Sequence[Ask]
    sheet: Worksheet
    counts: Counts
    too_long: int  # slots
    longest: int  # tokens in a prompt and its answer, at most

    @property
    def demand(self) -> Demand:
        first, *others = (ask.question.encoder.shared for ask in self.asks)
        shared = min([len(first), *(common_length(first, other) for other in others)])
        return Demand(self.counts.pending, self.longest, shared)

    def pending(self) -> Iterator[Prompt]:
        return self._prompts(self.sheet.pending())

    def distinct(self) -> Iterator[Prompt]:
        return self._prompts(self.sheet.distinct())

    def _prompts(self, batches: Iterator[pa.RecordBatch]) -> Iterator[Prompt]:
        for batch in batches:
            columns = (batch[name].to_pylist() for name in ("key", "question", "sample", "text", "slots"))
            for key, number, sample, text, slots in zip(*columns, strict=True):
                question = self.asks[number if number >= 0 else ~number].question
                yield Prompt(key, question, text, sample, slots, failed=number < 0)


def schedule(
    job: Job,
    asks: Sequence[Ask],
    source: Source,
    sheet: Worksheet,
    store: AnswerStore,
    *,
    fresh: bool = False,
    retry_errors: bool = False,
    since: int = 0,
    on_rows: Callable[[int], None] = lambda count: None,
) -> Schedule:
    asks = calibrated(job, asks, store)
    slots = _Slots(job, asks, sheet)
    columns = list(dict.fromkeys(column for ask in asks for column in ask.wording.columns))
    for batch in source.batches(columns):
        for row in rows_of(batch):
            slots.add(row)
        on_rows(batch.num_rows)
    slots.flush()
    counts = sheet.prepare(store, fresh=fresh, retry_errors=retry_errors, since=since)
    return Schedule(asks, sheet, counts, slots.too_long, slots.longest)


class _Slots:
    """Writes one slot for each sample of each question, in output order."""

    def __init__(self, job: Job, asks: Sequence[Ask], sheet: Worksheet) -> None:
        self.too_long = self.longest = 0
        self._asks = [(ask, ask.wording.columns) for ask in asks]
        self._samples = range(job.samples or 1)
        self._truncate = job.on_overflow == "truncate"
        self._sheet = sheet
        self._buffer: list[Slot] = []
        self._characters = 0

    def add(self, row: Row) -> None:
        outcomes = [
            None
            if columns and all(row[column] is None for column in columns)
            else fit_row(ask, row, truncate=self._truncate)
            for ask, columns in self._asks
        ]
        for sample in self._samples:
            for number, outcome in enumerate(outcomes):
                self._buffer.append(self._slot(number, sample, outcome))
            if self._characters > _BUFFER_CHARACTERS or len(self._buffer) > _BUFFER_SLOTS:
                self.flush()

    def flush(self) -> None:
        if self._buffer:
            self._sheet.add(pa.record_batch(list(zip(*self._buffer, strict=True)), schema=SLOT_SCHEMA))
        self._buffer, self._characters = [], 0

    def _slot(self, number: int, sample: int, outcome: Fitted | Unfit | None) -> Slot:
        question = self._asks[number][0].question
        if outcome is None:
            return None, number, sample, None, "skipped", SKIPPED
        if isinstance(outcome, Unfit):
            # It is stored like an answer, so that only the first run counts it against `max_error_rate`.
            self.too_long += outcome.too_long
            return question.failure_key(outcome.evidence), ~number, 0, outcome.reason, None, None
        self._characters += len(outcome.text)
        length = min(outcome.most_tokens + question.most_output, question.model.config.context_length)
        self.longest = max(self.longest, length)
        status = "truncated" if outcome.cut else None
        return question.key(outcome.text, sample), number, sample, outcome.text, status, outcome.cut
