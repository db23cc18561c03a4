"""Runs a job on its held-out rows as `run` does, and scores the output as `eval` does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.answering.engines import Engines
from batchgen.io.disk import writing
from batchgen.io.duck import connect
from batchgen.io.specs import InputSpec, OutputSpec
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.pipeline.answerers import on_this_machine
from batchgen.pipeline.progress import Options, Progress
from batchgen.pipeline.runner import run_rows
from batchgen.pipeline.state import State
from batchgen.pipeline.tables import JobTables
from batchgen.pipeline.workspace import Workspace
from batchgen.quality.gold import GoldOptions, find_gold
from batchgen.quality.scoring import Evaluation, score
from batchgen.quality.tables import Output
from batchgen.questions.checks import Row
from batchgen.questions.drawn import quotable
from batchgen.questions.prompter import Prompter, RowPrompt
from batchgen.store.answers import AnswerStore
from batchgen.summary import Summary
from batchgen.tools.tuning.split import Split

_POSITION, _GOLD = "held-out row", "held-out gold "


@dataclass(frozen=True)
class _ByPosition(Prompter):
    """The table has only each row's position in `cells`, which so reach the prompt exactly as read."""

    cells: Sequence[Row] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return (_POSITION,)

    def prompts(self, rows: Sequence[Row]) -> Iterator[RowPrompt]:
        return super().prompts(list(map(self._cells_of, rows)))

    def for_check(self, row: Row) -> Row | None:
        return super().for_check(self._cells_of(row))

    def is_empty(self, row: Row) -> bool:
        return super().is_empty(self._cells_of(row))

    def _cells_of(self, row: Row) -> Row:
        return self.cells[row[_POSITION]] if _POSITION in row else row


class _HeldOutRows(Workspace):
    def __init__(self, job: Job, state: State, split: Split) -> None:
        super().__init__(job, state, JobTables(job, None, state.scratch))
        self._split = split

    @cached_property
    def prompters(self) -> list[Prompter]:
        own, cells = self._split.prompter, [row.cells for row in self._split.held_out]
        question = replace(own.question, model=self.state.model)
        return [_ByPosition(**vars(replace(own, question=question)), cells=cells)]

    def stamp(self) -> None:
        return None

    def check(self) -> pa.Schema:
        return self.tables.assembly.schema


def score_held_out(
    job: Job, model: LanguageModel, splits: Sequence[Split], state: Path, watch: Callable[[Summary], None]
) -> list[Evaluation]:
    """One for each question with held-out rows. Their answers stay in `state`, so that it resumes."""
    store, evaluations = AnswerStore(state), []
    options = Options(watch=watch, start_engine=Engines())  # the weights go when it ends
    for split in (each for each in splits if each.held_out):
        with TemporaryDirectory("-batchgen") as folder, Progress(options).running() as progress:
            scratch = Path(folder)
            own = _held_out_job(job, split, scratch)
            work = _HeldOutRows(own, State(own, store, scratch), split)
            work.state.model = model
            run_rows(work, work.tables.sink, progress)
            with connect(scratch) as db:
                output = Output(work)
                columns = {field.name: _GOLD + field.own_name for field in output.fields}
                evaluations.append(score(db, output, find_gold(db, output, GoldOptions(columns=columns))))
    return evaluations


def _held_out_job(job: Job, split: Split, folder: Path) -> Job:
    """For one question, from a table of the held-out labels to an output beside it."""
    form, name, table = split.prompter.question.format, split.prompter.name, folder / "held-out.parquet"
    gold = form.to_columns([row.label.text for row in split.held_out])
    columns = {_GOLD + field.name: column for field, column in zip(form.fields, gold, strict=True)}
    drawn = split.prompter.wording.drawn
    quoted = drawn.columns.values() if drawn and form.quoted else ()  # for `_spans`
    texts = {
        each: pa.array([quotable(row.cells[each]) for row in split.held_out], pa.string()) for each in quoted
    }
    with writing(table):
        pq.write_table(pa.table({_POSITION: pa.arange(0, len(split.held_out)), **columns, **texts}), table)
    changes = {
        "input": InputSpec(path=str(table), hive=False),
        "output": OutputSpec(path=str(folder / "held-out answers.parquet")),
        "questions": {name: job.questions[name]} if job.questions and name else None,
        "max_error_rate": 1.0,
        "keep": {each: each for each in columns},
        **dict.fromkeys(["labels", "cascade", "key", "samples"]),
    }
    return on_this_machine(job).model_copy(update=changes)
