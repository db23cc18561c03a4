"""Divides a job's labels into those to train on and those to hold out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchgen.answering.answerer import Prompt
from batchgen.errors import JobError
from batchgen.learning.embedder import digest
from batchgen.learning.label_table import LabelledRow, identity
from batchgen.learning.labels import LabelledRows
from batchgen.questions.fitting import Unfit
from batchgen.questions.prompter import Prompter
from batchgen.tools.tuning.recipe import TuningOptions
from batchgen.tools.tuning.sequences import LabelledPrompt

log = logging.getLogger(__name__)

FEWEST_LABELS = 10
FEWEST_HELD_OUT, MOST_HELD_OUT = 2, 500


@dataclass(frozen=True)
class Split:
    """One question's. Its prompter knows no label but those of `training`."""

    prompter: Prompter
    training: Sequence[LabelledRow]
    held_out: Sequence[LabelledRow]

    def prompts(self) -> list[LabelledPrompt | Unfit]:
        """For each row of `training`, the prompt that a run would make if the row had no label."""
        prompter, cells = self.prompter, [row.cells for row in self.training]
        examples = prompter.labels.examples(cells) if prompter.labels else [()] * len(cells)
        return [
            fitted
            if isinstance(fitted, Unfit)
            else LabelledPrompt(
                Prompt(b"", prompter.question, fitted.text, cells=fitted.cells), row.label.text
            )
            for row, fitted in zip(self.training, map(prompter.prompt, cells, examples), strict=True)
        ]

    def asked_as(self, prompter: Prompter) -> "Split":
        """The same rows, for another prompter of this question."""
        return _split(prompter, self.training, self.held_out)


def split_labels(prompters: Sequence[Prompter], options: TuningOptions, seed: int) -> list[Split]:
    """A row's own cells decide where it goes, so it stays there when labels are added or reordered."""
    splits = []
    for prompter in prompters:
        rows, columns = _usable(prompter, options.limit), prompter.wording.columns
        draws = sorted(
            (1.0 if _is_example(prompter, row) else _draw(seed, identity(row.cells, columns)), n)
            for n, row in enumerate(rows)
        )
        count = min(MOST_HELD_OUT, sum(draw < options.held_out for draw, _ in draws))
        most = min(len(rows) // 2, sum(draw < 1 for draw, _ in draws))
        count = min(max(count, FEWEST_HELD_OUT), most) if options.held_out else 0
        drawn = [rows[n] for _, n in draws]
        splits += [_split(prompter, drawn[count:], drawn[:count])] if rows else []
    if (found := count_rows([[*each.training, *each.held_out] for each in splits])) < FEWEST_LABELS:
        raise JobError(
            f"tuning needs at least {FEWEST_LABELS} different rows with a label for every field, and has "
            f"{found}. Label more: a few hundred are usual. Until then, show them as `examples`."
        )
    return splits


def count_rows(by_question: Sequence[Sequence[LabelledRow]]) -> int:
    return len({row.number for rows in by_question for row in rows})


def _usable(prompter: Prompter, limit: int | None) -> list[LabelledRow]:
    labels, of = _labels(prompter), f" of `{prompter.name}`" if prompter.name else ""
    if not labels.rows and prompter.name:
        log.warning("`%s` has no labels, and the adapter will change its answers too.", prompter.name)
    if partial := sum(not row.label.whole for row in labels.rows.values()):
        log.warning("%s labelled rows lack some fields%s, and are not used.", f"{partial:,}", of)
    return sorted(labels.whole, key=lambda row: row.number)[:limit] if labels.rows else []


def _is_example(prompter: Prompter, row: LabelledRow) -> bool:
    """Whether the job's `examples` show the row with its answer, so that it cannot be held out."""
    shown = prompter.question.preamble.examples
    if not shown or isinstance(prompter.prompt(row.cells), Unfit):
        return False
    own = prompter.question.model.tokenizer.shield(prompter.wording.render(row.cells))
    return any(asked == own for asked, _ in shown)


def _draw(seed: int, row: bytes) -> float:
    return int.from_bytes(digest(f"{seed} {row.hex()}")[:8]) / 2**64


def _split(prompter: Prompter, training: Sequence[LabelledRow], held_out: Sequence[LabelledRow]) -> Split:
    columns = prompter.wording.columns
    rows = {identity(row.cells, columns): row for row in training}
    labels = replace(_labels(prompter), rows=rows, columns=columns)
    return Split(replace(prompter, labels=labels), training, held_out)


def _labels(prompter: Prompter) -> LabelledRows:
    assert isinstance(prompter.labels, LabelledRows)
    return prompter.labels
