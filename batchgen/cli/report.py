"""`batchgen report`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from batchgen.cli.eval import gold_arguments
from batchgen.cli.layout import show_bytes
from batchgen.cli.options import JobArguments, job_arguments
from batchgen.cli.terminal import Terminal, in_terminal

if TYPE_CHECKING:
    from batchgen.quality.gold import GoldOptions


@click.command("report", short_help="Write one HTML page about a job's output.")
@job_arguments
@click.option(
    "--html", metavar="PATH", help="Where to write it. By default NAME.report.html beside the output."
)
@in_terminal
@gold_arguments
def command(job: JobArguments, gold: "GoldOptions", terminal: Terminal, html: str | None) -> None:
    """Write one HTML page that works offline: statuses, speed, tokens, each field's answers, the least
    certain and the failed rows, and the scores where there is gold.

    \b
    Examples:
      batchgen report job.yaml
      batchgen report job.yaml --html tickets.html --gold labels.csv
    """
    loaded = job.load()
    from batchgen.quality.report import write_report

    written = write_report(loaded, None if html is None else Path(html), gold)
    terminal.result(asdict(written), f"Wrote {written.html} ({show_bytes(written.bytes)}).")
