"""A job with `cascade: {teacher: labels}`: a student answers every row, and there is no model to plan for."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from batchgen.io.batches import bounded, spool
from batchgen.io.sources.source import UNREADABLE, has_unreadable
from batchgen.job.spec import Job
from batchgen.learning.labels import LabelledRows, read_labels
from batchgen.pipeline.workspace import Workspace
from batchgen.prompts.cells import rows_of
from batchgen.questions.binding import bind_wording
from batchgen.questions.checks import Row, load_check
from batchgen.questions.field_orders import FieldOrders
from batchgen.questions.prompter import unrenderable
from batchgen.store.worksheet import ANSWER

if TYPE_CHECKING:
    from batchgen.cascade.from_labels import LabelsStudent

_BATCH_ROWS = 4096
_BLANK = {"filled": [], "new": True, "only_cut": False, "by_student": False}


class StudentRun:
    def __init__(self, work: Workspace) -> None:
        job, state, formats, source = work.job, work.state, work.tables.formats, work.tables.source
        self._work, self._unreadable = work, has_unreadable(source.schema)
        self._targets = list(filter(None, work.targets))
        arrange = FieldOrders.stored(job)
        questions = [
            (name, bind_wording(job, source.schema, name, form, str, arrange), form)
            for name, form in formats.items()
        ]
        table = work.tables.beyond_limit()  # so that a trial has the student that the full run will
        self._labels = read_labels(job, questions, source.schema, table, state.scratch, state.embedder)
        self._students: list[LabelsStudent] = []

    def count(self) -> Counter[str]:
        """The output's `rows`, and the answers in them that are `labelled` or `skipped`."""
        counts, job = Counter[str](), self._work.job
        for row in (row for rows in self._rows() for row in rows):
            counts.update(["rows", *(_outcome(job, each, row) for each in self._labels)] * (job.samples or 1))
        return counts

    def texts(self) -> list[list[tuple[str | None, str | None, str | None]]]:
        """For each row and question: its name, and what the student reads or else why it reads nothing."""
        job = self._work.job
        pairs = list(zip(job.asked, self._labels, strict=True))
        return [
            [(name, *_text(job, own, row)) for name, own in pairs] for rows in self._rows() for row in rows
        ]

    def teach(self, watch: Callable[[], None] = lambda: None) -> None:
        from batchgen.cascade.from_labels import LabelsStudent, taught_by

        job, state = self._work.job, self._work.state
        state.embedder.watch = watch
        for (name, spec), labels, target in zip(job.asked.items(), self._labels, self._targets, strict=True):
            with job.blame(*(() if name is None else ("questions", name)), "check"):
                check = load_check(spec.check, target.format, job.base)
            with job.blame("labels"):
                student = taught_by(
                    *(labels, target, state.embedder, state.store.folder, watch),
                    reuse=not state.fresh,
                    keep=not state.only_looks,
                )
            self._students.append(
                LabelsStudent(
                    student, target, labels, check, state.embedder, job.skip_empty, self._unreadable
                )
            )

    def answers(self, on_rows: Callable[[int], None] = lambda count: None) -> Iterator[pa.RecordBatch]:
        """Each slot's, as a worksheet gives them. The input has been read when this returns."""
        samples = self._work.job.samples or 1

        def batches() -> Iterator[pa.RecordBatch]:
            for rows in self._rows():
                by_row = zip(*(each.answer(rows) for each in self._students), strict=True)
                slots = [_BLANK | slot for own in by_row for slot in own * samples]
                yield pa.RecordBatch.from_pylist(slots, ANSWER)
                on_rows(len(rows) * samples)

        return spool(self._work.state.scratch, ANSWER, batches()).batches()

    def report(self) -> dict[str, Any]:
        """With `questions`, `accuracy` and its interval are those of the question that does worst."""
        reports = [each.student.report for each in self._students]
        worst = min((each["held_out"] for each in reports), key=lambda each: each["accuracy"])
        return {
            "teacher": "labels",
            "accuracy": worst["accuracy"],
            "interval": worst["interval"],
            "held_out_rows": worst["rows"],
            "trained_rows": max(each["trained_rows"] for each in reports),
            "features": "n-grams and embeddings" if any(r["embedded"] for r in reports) else "n-grams",
            "fields": {
                field.name: report["fields"][field.own_name]
                for target, report in zip(self._targets, reports, strict=True)
                for field in target.fields
            },
        }

    def _rows(self) -> Iterator[Sequence[Row]]:
        columns = dict.fromkeys(c for each in self._labels for c in (*each.wording.columns, *each.columns))
        if self._unreadable:
            columns[UNREADABLE.name] = None
        for batch in bounded(self._work.tables.source.batches(list(columns)), rows=_BATCH_ROWS):
            yield list(rows_of(batch))


def _outcome(job: Job, labels: LabelledRows, row: Row) -> str:
    if (label := labels.label(row)) and label.whole:
        return "labelled"
    return "skipped" if labels.wording.skipped(row, empty_too=job.skip_empty) else "asked"


def _text(job: Job, labels: LabelledRows, row: Row) -> tuple[str | None, str | None]:
    if (outcome := _outcome(job, labels, row)) != "asked":
        return None, "it has a label" if outcome == "labelled" else "it is skipped"
    try:
        return labels.wording.render(row), None
    except Exception as error:  # a template runs the user's expressions on the row's values
        return None, unrenderable(error)
