"""Refuses a prompt that prints a column with no text, such as one of pictures, before any work is done."""

from collections.abc import Sequence

from batchgen.io.batches import first_rows
from batchgen.io.sources.source import Source
from batchgen.job.spec import Job
from batchgen.prompts.cell_types import CannotShow, may_lack_text
from batchgen.prompts.cells import rows_of
from batchgen.questions.prompter import Prompter

FIRST_ROWS = 1000  # a later row with such a cell fails alone


def check_first_rows(job: Job, prompters: Sequence[Prompter], source: Source) -> None:
    for prompter in prompters:
        wording = prompter.wording
        printed = set(wording.columns) - wording.pictured
        if not any(may_lack_text(source.schema.field(column)) for column in printed):
            continue
        batches = first_rows(source.batches(wording.columns), FIRST_ROWS)
        for number, row in enumerate((row for batch in batches for row in rows_of(batch)), 1):
            try:
                wording.render(row)
            except CannotShow as error:
                raise job.error(("prompt",), f"in row {number:,}, {error}.") from error
            except Exception:  # any other fault is the row's own
                continue
