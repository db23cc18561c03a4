"""`batchgen status` and `batchgen gc`"""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from batchgen.cli.layout import aligned, show_bytes
from batchgen.cli.options import JobArguments, job_arguments
from batchgen.cli.terminal import Terminal, in_terminal

if TYPE_CHECKING:
    from batchgen.tools.upkeep import Status


@click.command(short_help="Show how far a job is.")
@job_arguments
@in_terminal
def status(job: JobArguments, terminal: Terminal) -> None:
    """Show how many of a job's rows have answers, and how its last run went. It works beside a run.

    \b
    Example:
      batchgen status job.yaml
    """
    loaded = job.load()
    from batchgen.tools.upkeep import read_status

    found = read_status(loaded)
    figures = {
        "Rows answered": f"{found.answered_rows:,} of {found.rows:,}",
        "Prompts to go": f"{found.pending_prompts:,}",
        "Last run": _last_run(found),
        "Output": found.output + ("" if found.output_exists else " (not written yet)"),
        "State": f"{found.state} ({found.stored_answers:,} answers, {show_bytes(found.state_bytes)})",
    }
    terminal.result(asdict(found), aligned(figures))


@click.command(short_help="Drop the stored answers that a job no longer uses.")
@job_arguments
@click.option("-y", "--yes", is_flag=True, help="Drop them. Without this they are only counted.")
@in_terminal
def gc(job: JobArguments, terminal: Terminal, yes: bool) -> None:
    """Find the stored answers that the job no longer uses, and with --yes drop them.

    An answer is in use when a row of the input needs it, with the job and the parameters as they are now.
    Answers for other parameters, or for another job with the same `state`, count as unused.

    \b
    Example:
      batchgen gc job.yaml --yes
    """
    loaded = job.load()
    from batchgen.tools.upkeep import sweep

    swept = sweep(loaded, drop=yes)
    text = f"{swept.unused:,} of the {swept.stored_answers:,} answers in {swept.state}"
    if swept.dropped:
        text = f"Dropped {text}, which freed {show_bytes(max(0, swept.freed_bytes))}."
    else:
        text += " are not used by this job." + " Add --yes to drop them." * bool(swept.unused)
    terminal.result(asdict(swept), text)


def _last_run(found: "Status") -> str:
    last = found.last_run
    if last is None:
        return "none"
    if found.running:
        return f"running since {last['started']}, as process {last['pid']} on {last['host']}"
    if "summary" not in last:
        return f"started {last['started']}, and was killed"
    summary = last["summary"]
    if summary["phase"] != "done":
        return f"stopped {last['ended']} while {summary['phase']}, with {summary['generated']:,} generated"
    counts = ", ".join(f"{summary[name]:,} {name}" for name in ("ok", "truncated", "skipped", "errors"))
    return f"finished {last['ended']}: {counts}"
