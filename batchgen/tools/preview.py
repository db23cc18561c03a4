"""`batchgen preview`: a job's first rows as the model sees them, with their answers. It stores nothing."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from batchgen.answering.engines import EngineStarter, start_local_engine
from batchgen.job.spec import Job
from batchgen.pipeline.assembly import Tally
from batchgen.pipeline.runner import Options, Run
from batchgen.pipeline.workspace import Workspace, inspect_workspace
from batchgen.prompts.cells import rows_of
from batchgen.questions.binding import Ask, Row
from batchgen.questions.fitting import SKIPPED, Unfit, fit_row
from batchgen.store.answers import AnswerStore


@dataclass(frozen=True)
class Asked:
    question: str | None
    prompt: str | None
    """The whole of it, decoded from the tokens that the model gets. None when the row cannot be asked."""
    tokens: int
    problem: str | None


@dataclass(frozen=True)
class PreviewRow:
    row: int
    """From 1."""
    key: object
    prompts: list[Asked]
    answer: dict[str, Any] | None
    """The output's own columns."""


@dataclass(frozen=True)
class Preview:
    shared: str
    """What every prompt starts with: the system message and examples."""
    shared_tokens: int
    rows: list[PreviewRow]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def preview(
    job: Job, count: int = 3, *, answers: bool = True, start_engine: EngineStarter = start_local_engine
) -> Preview:
    """A row's first sample stands for all. Without `answers`, no weights are loaded."""
    with inspect_workspace(job, limit=count) as work:
        work.check()
        key, asks = work.assembly.key, work.asks
        used = [column for ask in asks for column in ask.wording.columns]
        columns = list(dict.fromkeys([*used, *filter(None, [key])]))
        rows = [row for batch in work.source.batches(columns) for row in rows_of(batch)]
        found = _answers(work, start_engine) if answers else [None] * len(rows)
        shared = min((ask.question.encoder.shared for ask in asks), key=len)
        return Preview(
            _decoded(asks[0], shared),
            len(shared),
            [
                PreviewRow(number, row[key] if key else None, [_asked(job, ask, row) for ask in asks], answer)
                for number, (row, answer) in enumerate(zip(rows, found, strict=True), 1)
            ],
        )


def _asked(job: Job, ask: Ask, row: Row) -> Asked:
    if ask.wording.columns and all(row[column] is None for column in ask.wording.columns):
        return Asked(ask.name, None, 0, SKIPPED)
    fitted = fit_row(ask, row, truncate=job.on_overflow == "truncate")
    if isinstance(fitted, Unfit):
        return Asked(ask.name, None, 0, fitted.reason)
    [tokens] = ask.question.encoder.encode([fitted.text])
    return Asked(ask.name, _decoded(ask, tokens), len(tokens), fitted.cut)


def _decoded(ask: Ask, tokens: Sequence[int]) -> str:
    # The vocabulary marks a control token with a byte that UTF-8 never has.
    return ask.question.model.vocabulary.decode(tokens).replace(b"\xff", b"").decode(errors="replace")


def _answers(work: Workspace, start_engine: EngineStarter) -> Sequence[dict[str, Any] | None]:
    """Stored answers are copied to a store that is then thrown away, and the rest are generated into it."""
    job, store = work.job, AnswerStore(work.scratch / "preview")
    with work.schedule() as schedule:
        store.add(list(work.store.lookup([prompt.key for prompt in schedule.distinct()]).values()))
        run = Run(job, Options(start_engine=start_engine))
        run.generate(schedule, store)
        batches = work.assembly.batches(work.source, schedule.sheet.answers(store), Tally())
        own = [name for name in work.assembly.schema.names[len(work.assembly.kept) :] if name != "_sample"]
        table = pa.Table.from_batches(batches, work.assembly.schema).select(own)
    return list(table.to_pylist()[:: job.samples or 1])
