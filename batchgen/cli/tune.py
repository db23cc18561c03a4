"""`batchgen tune`"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.options import JobArguments, job_arguments
from batchgen.cli.progress import intervals, progress_bar
from batchgen.cli.terminal import Terminal, in_terminal
from batchgen.text.durations import parse_duration, show_duration

if TYPE_CHECKING:
    from batchgen.tools.tuning import Tuning

log = logging.getLogger(__name__)

_DOING = {
    "reading": "Reading the labels",
    "before": "Scoring the held-out rows without the adapter",
    "loading": "Loading the model to train",
    "after": "Scoring the held-out rows with the adapter",
}


@click.command("tune", short_help="Train a LoRA adapter on a job's labels.")
@job_arguments
@click.option("--adapter", required=True, metavar="DIR", help="The folder to save the adapter as.")
@click.option("--no-examples", is_flag=True, help="Train for the job without its examples and nearest.")
@click.option("--limit", type=int, metavar="N", help="Use only the first N labelled rows.")
@click.option("--held-out", type=float, metavar="SHARE", help="Of the labels, to score on. Default 0.1.")
@click.option("--epochs", type=int, metavar="N", help="Passes over the labels. By default, more for fewer.")
@click.option("--rank", type=int, metavar="N", help="Of the adapter's matrices. Default 16.")
@click.option("--learning-rate", type=float, metavar="RATE", help="By default, less for a wider model.")
@click.option("--seed", type=int, metavar="N", help="By default the job's.")
@click.option(
    "--max-time", metavar="TIME", help="Stop cleanly after this long, such as 90m, with exit code 75."
)
@in_terminal
def command(
    terminal: Terminal, job: JobArguments, adapter: str, no_examples: bool, max_time: str | None, **given: Any
) -> None:
    """Train a LoRA adapter on a job's labels, or resume that, and score it on labels that are held out.

    \b
    Examples:
      batchgen tune job.yaml --adapter adapters/job
      batchgen run job.yaml --set model.adapter=adapters/job
      batchgen tune job.yaml --adapter adapters/job --no-examples --max-time 30m
      batchgen tune job.yaml --adapter adapters/job --set labels=labelled.csv
    """
    terminal.stop_message = "Stopped. Run again to go on from the last checkpoint."
    from batchgen.tools.tuning import Tuning, TuningOptions, tune_job

    result, options = Tuning(), TuningOptions.parse(examples=not no_examples, **given)
    terminal.partial = result.as_dict
    seconds = None if max_time is None else parse_duration(max_time)
    with _watching(terminal) as watch:
        tune_job(job.load(), adapter, options, max_time=seconds, result=result, watch=watch)
    terminal.result(result.as_dict(), _describe(result, adapter, no_examples))


@contextmanager
def _watching(terminal: Terminal) -> Iterator[Callable[["Tuning"], None]]:
    phase, due, (first, later) = "starting", 0.0, intervals(terminal)
    with progress_bar(terminal) as show:

        def watch(result: "Tuning") -> None:
            nonlocal phase, due
            terminal.raise_if_stopped()
            now, changed = time.monotonic(), result.phase != phase
            if (changed or now >= due) and result.phase not in ("starting", "done"):
                phase, due = result.phase, now + (first if changed and result.phase == "training" else later)
                figures = {name: result[name] for name in ("phase", "steps", "steps_done", "seconds_left")}
                total = result.steps if phase == "training" else None
                show(_DOING.get(phase) or _training(result), figures, result.steps_done, total)

        yield watch


def _training(result: "Tuning") -> str:
    text = f"Training on {result.trained_rows:,} rows: {result.steps_done:,}/{result.steps:,} steps"
    if result.seconds_left is None:
        return text
    return f"{text}, loss {result.loss:.3f}, {show_duration(result.seconds_left)} left"


def _describe(result: "Tuning", adapter: str, no_examples: bool) -> str:
    trained = f"trained on {result.trained_rows:,} rows for {result.epochs} epoch{'s' * (result.epochs > 1)}"
    lines = [f"{adapter} holds the adapter, {trained}.{'' if result.new_steps else ' No training was left.'}"]
    if result.after is not None:
        lines += [
            f"Accuracy on {result.held_out_rows:,} held-out rows: {result.before:.3f} before and "
            f"{result.after:.3f} after. The commonest label scores {result.baseline:.3f}."
        ]
    if result.f1_before is not None and result.f1_after is not None:
        lines += [f"F1: {result.f1_before:.3f} before and {result.f1_after:.3f} after."]
    if result.helped is not False:
        removal = ", and remove its `examples` and `labels.nearest`" * no_examples
        lines += [f"To use it, set the job's `model.adapter` to that folder{removal}."]
    return "\n".join(lines)
