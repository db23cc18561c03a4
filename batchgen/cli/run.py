"""`batchgen run`"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.options import JobArguments, job_arguments, limit_option
from batchgen.cli.progress import watching
from batchgen.cli.terminal import Command, Terminal, in_terminal
from batchgen.summary import Summary
from batchgen.text.amounts import show_amount
from batchgen.text.durations import parse_duration, show_duration

if TYPE_CHECKING:
    from batchgen.pipeline.progress import Options

log = logging.getLogger(__name__)

_NAMED_LABELS = 5


def resumable(command: Command) -> Command:
    """Adds --max-time, --fresh and --retry-errors, shows the run's progress, and ends with its summary."""

    @click.option(
        "--max-time", metavar="TIME", help="Stop cleanly after this long, such as 90m, with exit code 75."
    )
    @click.option("--fresh", is_flag=True, help="Ignore the stored answers.")
    @click.option("--retry-errors", is_flag=True, help="Try the rows that failed before once more.")
    @in_terminal
    @wraps(command)
    def wrapper(
        terminal: Terminal, max_time: str | None, fresh: bool, retry_errors: bool, **rest: Any
    ) -> None:
        summary = Summary()
        terminal.partial = summary.as_dict
        seconds = None if max_time is None else parse_duration(max_time)
        with summary.loading():
            from batchgen.pipeline.progress import Options

        with watching(terminal) as watch:
            command(Options(None, False, seconds, fresh, retry_errors, watch), summary, **rest)
        log.info("%s", describe(summary), extra={"figures": summary.as_dict()})
        terminal.result(summary.as_dict())
        terminal.exit_code = summary.exit_code

    return wrapper


@click.command(short_help="Run a job, or resume it.")
@job_arguments
@limit_option
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Run on N Ray workers.")
@click.option(
    "--max-cost",
    type=click.FloatRange(min=0),
    metavar="AMOUNT",
    help="With model.price: stop cleanly once the run has cost this much, with exit code 75.",
)
@resumable
def run(
    options: "Options",
    summary: Summary,
    job: JobArguments,
    limit: int | None,
    workers: int | None,
    max_cost: float | None,
) -> None:
    """Run a job, or resume it. Only prompts with no stored answer go to the model.

    \b
    Examples:
      batchgen run job.yaml
      batchgen run job.yaml --limit 100 --output out/trial.parquet
      batchgen run job.yaml --param day=2026-01-31 --max-time 90m --json
      batchgen run job.yaml --set engine.threads=4 --set max_tokens=64

    \b
    Exit codes:
      0         done
      1         the run failed
      2         the job or its input is wrong, and a retry will not help
      3         done and written, but more rows failed than max_error_rate allows
      75        not finished, run it again
      130, 143  interrupted or terminated, with finished answers saved
    """
    if workers is not None:
        job = replace(job, settings=[*job.settings, f"cluster.workers={workers}"])
    if max_cost is not None:
        job = replace(job, settings=[*job.settings, f"model.max_cost={max_cost:.12f}"])
    with summary.loading():
        loaded = job.load()
        from batchgen.pipeline.runner import run_job

    run_job(loaded, replace(options, limit=limit, output_named=job.output is not None), summary)


def describe(summary: Summary) -> str:
    statuses = {
        "ok": summary.ok,
        "truncated": summary.truncated,
        "skipped": summary.skipped,
        "failed": summary.errors,
    }
    counts = ", ".join(f"{count:,} {name}" for name, count in statuses.items() if count or name == "ok")
    result = f"{summary.rows:,} row{'s' * (summary.rows != 1)} in {summary.output}: {counts}."
    if summary.by_label:
        result += f" {summary.by_label:,} came from the labels."
    if summary.empty:
        result += f" {summary.empty:,} of them had only empty cells, which `skip_empty: true` would skip."
    if summary.cascade:
        result += f"\n{_cascade(summary, summary.cascade)}"
    if not summary.generated:
        return f"{result}\nNothing needed the model. {summary.reused:,} answers were reused."
    took, loading = show_duration(summary.run_seconds), show_duration(summary.load_seconds)
    place = f"{summary.kernels} in {summary.precision}" if summary.precision else f"the {summary.kernels}"
    cost = "" if summary.cost is None else f" The cost was {show_amount(summary.cost)}."
    return (
        f"{result}\n{summary.generated:,} generated and {summary.reused:,} reused in {took} "
        f"({summary.generated / summary.run_seconds:,.1f} generated/s), after {loading} of loading.\n"
        f"{summary.computed_tokens:,} of {summary.prompt_tokens + summary.output_tokens:,} tokens computed "
        f"({summary.saved_share:.0%} saved), on {place}.{cost}"
    )


def _cascade(summary: Summary, found: Mapping[str, Any]) -> str:
    answered = f"The student answered {summary.by_student:,} rows"
    if found["teacher"] == "labels":
        held_out = f"{found['held_out_rows']:,} held-out labels"
        return f"{answered}. Its accuracy on {held_out} is {_share(found, 'accuracy')}."
    lines = [f"The model answered{' the rest' * bool(summary.by_student)}: {found['reason']}."] * bool(
        found["reason"]
    )
    if summary.by_student:
        promise = f"at least {100 * found['at_least']:g}% of all rows agree with the model"
        lines.insert(0, f"{answered}. With {100 * (1 - found['risk']):g}% certainty, {promise}.")
        weak = [
            f"{field} = {label!r:.60} in {_share(each, 'agreement')}"
            for field, labels in found["labels"].items()
            for label, each in sorted(labels.items(), key=lambda pair: pair[1]["interval"][1])
            if each["interval"][1] < found["agreement"]
        ]
        lines += [f"Some labels agree less often: {'; '.join(weak[:_NAMED_LABELS])}."] * bool(weak)
    return "\n".join(lines)


def _share(found: Mapping[str, Any], name: str) -> str:
    return f"{found[name]:.1%} ({found['interval'][0]:.1%} to {found['interval'][1]:.1%})"
