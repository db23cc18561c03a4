"""`batchgen preview`: a job's first rows as the model sees them, with their answers. It stores nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchgen.answering.engines import PROCESS_ENGINES, EngineStarter
from batchgen.job.spec import Job
from batchgen.pipeline.answerers import check_answerer, on_this_machine
from batchgen.pipeline.assembly import Tally
from batchgen.pipeline.by_student import StudentRun
from batchgen.pipeline.generation import answer_pending
from batchgen.pipeline.progress import Options, Progress
from batchgen.pipeline.workspace import Workspace, inspect_workspace
from batchgen.prompts.cells import rows_of
from batchgen.questions.checks import Row
from batchgen.questions.fitting import Unfit
from batchgen.questions.prompter import Prompter
from batchgen.store.answers import AnswerStore


@dataclass(frozen=True)
class ShownPrompt:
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
    prompts: list[ShownPrompt]
    answer: dict[str, Any] | None
    """The output's own columns."""


@dataclass(frozen=True)
class Preview:
    shared: str
    """What every prompt starts with: the system message and examples."""
    shared_tokens: int
    rows: list[PreviewRow]


def preview(
    job: Job, count: int = 3, *, answers: bool = True, start_engine: EngineStarter = PROCESS_ENGINES
) -> Preview:
    """A row's first sample stands for all. Without `answers`, no weights are loaded."""
    if not job.taught_by_labels:  # a few rows teach no student, so they get the model's answers
        job = job.model_copy(update={"cascade": None})
    with inspect_workspace(job, limit=count) as work:
        check_answerer(on_this_machine(job))
        work.check()
        if job.taught_by_labels:
            return _student_preview(work, answers=answers)
        key, prompters = work.tables.assembly.key, work.prompters
        used = [column for prompter in prompters for column in prompter.columns]
        columns = list(dict.fromkeys([*used, *filter(None, [key])]))
        rows = [row for batch in work.output_source.batches(columns) for row in rows_of(batch)]
        found = _answers(work, start_engine) if answers else [None] * len(rows)
        shared = min((prompter.question.compiled.shared for prompter in prompters), key=len)
        return Preview(
            _decoded(prompters[0], shared),
            len(shared),
            [
                PreviewRow(
                    number,
                    row[key] if key else None,
                    [_shown(prompter, piece) for piece in _pieces(work, row) for prompter in prompters],
                    answer,
                )
                for number, (row, answer) in enumerate(zip(rows, found, strict=True), 1)
            ],
        )


def _pieces(work: Workspace, row: Row) -> list[Row]:
    """What an output row's prompts are made from."""
    if work.pieces is None or work.pieces is work.output_source:
        return [row]
    return [piece.row for piece in work.pieces.splitter.pieces(row)]


def _student_preview(work: Workspace, *, answers: bool) -> Preview:
    run, key = StudentRun(work), work.tables.assembly.key
    texts = run.texts()
    keys = (
        [cell for batch in work.tables.source.batches([key]) for cell in batch[key].to_pylist()]
        if key
        else []
    )
    if answers:
        run.teach()
    found = _own_columns(work, run.answers()) if answers else [None] * len(texts)
    rows = [
        PreviewRow(n + 1, keys[n] if key else None, [ShownPrompt(q, t, 0, why) for q, t, why in own], answer)
        for n, (own, answer) in enumerate(zip(texts, found, strict=True))
    ]
    return Preview("", 0, rows)


def _shown(prompter: Prompter, row: Row) -> ShownPrompt:
    [(fitted, _)] = prompter.prompts([row])
    if fitted is None:
        return ShownPrompt(prompter.name, None, 0, "it has a label")
    if isinstance(fitted, Unfit):
        return ShownPrompt(prompter.name, None, 0, fitted.reason)
    [tokens] = prompter.question.compiled.encoder.encode([fitted.text])
    return ShownPrompt(prompter.name, _decoded(prompter, tokens), len(tokens), fitted.cut)


def _decoded(prompter: Prompter, tokens: Sequence[int]) -> str:
    return prompter.question.model.decode(tokens)


def _answers(work: Workspace, start_engine: EngineStarter) -> Sequence[dict[str, Any] | None]:
    """Stored answers are copied to a store that is then thrown away, and the rest are generated into it."""
    job, state, store = on_this_machine(work.job), work.state, AnswerStore(work.state.scratch / "preview")
    progress = Progress(Options(start_engine=start_engine))
    with progress.running(), work.scheduled() as schedule:
        keys = [key for batch in schedule.sheet.distinct() for key in batch["key"].to_pylist()]
        store.add(list(state.store.lookup(keys).values()))
        return _own_columns(work, answer_pending(job, state.model, schedule, store, progress).answers)


def _own_columns(work: Workspace, answers: Iterator[pa.RecordBatch]) -> Sequence[dict[str, Any] | None]:
    assembly = work.tables.assembly
    table = pa.Table.from_batches(work.assemble(answers, Tally()), assembly.schema)
    own = [name for name in assembly.schema.names[len(assembly.kept) :] if name != "_sample"]
    return list(table.select(own).to_pylist()[:: work.job.samples or 1])
