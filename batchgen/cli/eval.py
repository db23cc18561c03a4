"""`batchgen eval`"""

from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.layout import columns, one_line
from batchgen.cli.options import JobArguments, job_arguments
from batchgen.cli.terminal import Command, Terminal, in_terminal

if TYPE_CHECKING:
    from batchgen.job.spec import Job
    from batchgen.quality.comparison import Comparison
    from batchgen.quality.gold import GoldOptions
    from batchgen.quality.scoring import Evaluation, Score

_CONFUSIONS = 10


def gold_arguments(command: Command) -> Command:
    """Adds the options that say where the right answers are, and passes them on as `gold`."""

    @click.option("--gold-prefix", default="gold_", show_default=True, help="Starts each gold column's name.")
    @click.option(
        "--gold-column", multiple=True, metavar="FIELD=COLUMN", help="A gold column of another name."
    )
    @click.option("--gold", metavar="FILE", help="A table of gold values, matched on the job's key.")
    @click.option(
        "--loose", is_flag=True, help="Ignore case, spacing, end punctuation and the order of lists."
    )
    @click.option("--skip-null-gold", is_flag=True, help="Never take a NULL gold cell for the answer null.")
    @wraps(command)
    def wrapper(
        gold_prefix: str,
        gold_column: list[str],
        gold: str | None,
        loose: bool,
        skip_null_gold: bool,
        **rest: Any,
    ) -> None:
        from batchgen.quality.gold import GoldOptions

        named = dict(pair.rpartition("=")[::2] for pair in gold_column)
        command(gold=GoldOptions(gold_prefix, named, gold, loose, skip_null_gold), **rest)

    return wrapper


@click.command("eval", short_help="Score a job's output against gold columns.")
@job_arguments
@click.option("--against", metavar="OTHER", help="Another job file, or another output of this job.")
@in_terminal
@gold_arguments
def command(job: JobArguments, gold: "GoldOptions", terminal: Terminal, against: str | None) -> None:
    """Score a job's output. The column gold_X holds the right value of the field X.

    The baseline is the accuracy of always giving the commonest gold. Precision, recall and F1 are for
    fields that may be null or are lists. Rows that took their answer from `labels` are left out.

    \b
    Examples:
      batchgen eval job.yaml
      batchgen eval job.yaml --gold-column topic=category --loose
      batchgen eval job.yaml --gold labels.csv --json
      batchgen eval job.yaml --against bigger-model.yaml
    """
    loaded, other = job.load(), None if against is None else _other(job, against)
    from batchgen.quality.scoring import evaluate

    result = evaluate(loaded, gold, against=other)
    terminal.result(result.as_dict(), describe(result))


def _other(job: JobArguments, name: str) -> "Job":
    from batchgen.io.formats import format_of

    if name.endswith("/") or Path(name).is_dir():
        return replace(job, output=name.rstrip("/") + "/").load()
    is_output = format_of(name) not in (None, "json")
    return (replace(job, output=name) if is_output else JobArguments(name, None, (), job.params)).load()


def describe(result: "Evaluation") -> str:
    opening = f"{result.scored_rows:,} of the {result.rows:,} rows in {result.output} have gold"
    if result.label_rows:
        opening += f", besides {result.label_rows:,} whose `_source` is `label`, which are left out"
    opening += "."
    if result.unanswered:
        opening += f"\nCells of failed or skipped rows, which count as wrong: {result.unanswered:,}."
    sections = [opening, _describe_scores(result)]

    table: list[tuple[str, ...]]
    if commonest := result.commonest_confusions(_CONFUSIONS):
        table = [
            (f"{c.count:,}", name, one_line(c.gold, 40), one_line(c.answer, 40)) for name, c in commonest
        ]
        sections.append(
            "Commonest confusions\n" + columns([("Count", "Field", "Gold", "Answer"), *table], "><<<", 2)
        )
    if result.thresholds:
        table = [(f"{t.confidence:.2f}", f"{t.kept:.1%}", _figure(t.accuracy)) for t in result.thresholds]
        header = ("At least", "Cells kept", "Accuracy")
        sections.append("By confidence\n" + columns([header, *table], ">>>", 2))
    if result.against:
        sections.append(_describe_comparison(result.against))
    return "\n\n".join(sections)


def _describe_scores(result: "Evaluation") -> str:
    def line(name: str, score: "Score", macro_f1: float | None) -> tuple[str, ...]:
        interval = "{:.3f} to {:.3f}".format(*score.interval)
        figures = macro_f1, score.baseline, score.precision, score.recall, score.f1, score.auroc
        return name, f"{score.cells:,}", _figure(score.accuracy), interval, *map(_figure, figures)

    header = (
        "Field",
        "Cells",
        "Accuracy",
        "95% interval",
        "Macro F1",
        "Baseline",
        "Precision",
        "Recall",
        "F1",
        "AUROC",
    )
    lines = [line(name, score, score.macro_f1) for name, score in result.fields.items()]
    lines += [line("(all)", result, None)] * (len(result.fields) > 1)
    filled = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    return columns(list(zip(*filled, strict=True)), "<" + ">" * (len(filled) - 1))


def _describe_comparison(against: "Comparison") -> str:
    """A lead is given to whichever job has it, so that no sign needs explaining."""
    gaps = {**against.fields, "(all)": against} if len(against.fields) > 1 else against.fields
    table = [("Field", "This job", "Other job", "Ahead", "By", "95% interval", "p")]
    for name, gap in gaps.items():
        sign = 1 if gap.difference > 0 else -1
        ahead = "neither" if not gap.difference else "other job" if sign > 0 else "this job"
        interval = "{:.3f} to {:.3f}".format(*sorted(sign * end for end in gap.interval))
        p_value = "<0.001" if gap.p_value < 0.001 else f"{gap.p_value:.3f}"
        accuracies = _figure(gap.accuracy), _figure(gap.other_accuracy)
        table.append((name, *accuracies, ahead, _figure(abs(gap.difference)), interval, p_value))
    ours, theirs = _figure(against.accuracy), _figure(against.other_accuracy)
    verdict = {
        "this": f"This job is better: its accuracy is {ours}, and the other job's is {theirs}.",
        "other": f"The other job is better: its accuracy is {theirs}, and this job's is {ours}.",
        "unclear": "Neither is clearly better: chance alone could give this difference.",
    }[against.better]
    return (
        f"Against the other job, {against.output}, on {against.rows:,} rows\n{columns(table, '<>><>>>', 2)}\n"
        f"Only this job is right in {against.only_this_right:,} cells, and only the other in "
        f"{against.only_other_right:,}.\n{verdict}"
    )


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
