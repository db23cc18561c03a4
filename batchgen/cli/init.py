"""`batchgen init`"""

import shlex
from dataclasses import asdict
from pathlib import Path

import click

from batchgen.cli.layout import aligned
from batchgen.cli.terminal import Terminal, in_terminal


@click.command("init", short_help="Write a starter job for a table.")
@click.argument("source", metavar="INPUT")
@click.option(
    "-j", "--job", "file", default="job.yaml", show_default=True, metavar="PATH", help="What to write."
)
@click.option("--model", metavar="NAME", help="The model, instead of one chosen for this machine.")
@click.option("--table", metavar="NAME", help="Which table, when INPUT is a DuckDB file.")
@click.option("--force", is_flag=True, help="Replace the job file if it exists.")
@in_terminal
def command(
    terminal: Terminal, source: str, file: str, model: str | None, table: str | None, force: bool
) -> None:
    """Look at a table, and write a short job for it that runs as it is.

    Columns of text go into the prompt. A column named gold_X becomes the field X, with its labels.

    \b
    Examples:
      batchgen init tickets.csv
      batchgen init 'reviews/*.parquet' --job reviews.yaml
      batchgen init shop.duckdb --table orders
    """
    from batchgen.tools.starter import write_starter

    starter = write_starter(source, Path(file), model=model, name=table, force=force)
    job = shlex.quote(starter.job)
    steps = {
        f"batchgen preview {job}": "see a few prompts and answers",
        f"batchgen plan {job} --estimate": "count the work and predict the time",
        f"batchgen run {job}": "answer every row",
    }
    steps |= {f"batchgen eval {job}": "score the answers"} if starter.gold_columns else {}
    steps |= {f"batchgen report {job}": "see the result on one page"}
    text = (
        f"Wrote {starter.job}: {starter.model} reads {', '.join(starter.prompt_columns)} "
        f"and answers {', '.join(starter.fields)}.\n"
        f"Edit it to ask what you want to know. Then:\n{aligned(steps, 2)}"
    )
    terminal.result(asdict(starter), text)
