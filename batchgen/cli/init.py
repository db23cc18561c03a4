"""`batchgen init`"""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from batchgen.cli.layout import aligned
from batchgen.cli.options import named
from batchgen.cli.terminal import Terminal, in_terminal


@click.command("init", short_help="Write a starter job for a table.")
@click.argument("source", metavar="[INPUT]", required=False)
@click.option(
    "-j", "--job", "file", default="job.yaml", show_default=True, metavar="PATH", help="What to write."
)
@click.option("--model", metavar="NAME", help="The model, instead of one chosen for this machine.")
@click.option("--force", is_flag=True, help="Replace the job file if it exists.")
@click.option("--table", metavar="NAME", help="Which table, when INPUT is a DuckDB file.")
@click.option("--query", metavar="SQL", help="A DuckDB query, on INPUT if that is given.")
@click.option(
    "--param", "params", multiple=True, metavar="NAME=VALUE", help="A value for $NAME in the query."
)
@click.option("--format", metavar="NAME", help="Such as csv or jsonl, when the name does not tell it.")
@click.option("--encoding", metavar="NAME", help="The text encoding, such as cp1252.")
@click.option("--delimiter", metavar="CHARACTER", help="CSV: the character between cells, or the word tab.")
@click.option("--no-header", is_flag=True, help="CSV: the first row is data, and not the names.")
@click.option("--names", metavar="A,B,...", help="CSV: the columns' names.")
@click.option("--skip", type=click.IntRange(min=0), metavar="N", help="CSV: the lines above the table.")
@click.option("--sheet", metavar="NAME", help="Excel: the sheet's name, or its number from 1.")
@click.option("--records", metavar="KEY", help="JSON: the key under which the rows are.")
@click.option("--set", "settings", multiple=True, metavar="input.KEY=VALUE", help="Any other key of `input`.")
@in_terminal
def command(
    terminal: Terminal,
    source: str | None,
    file: str,
    model: str | None,
    force: bool,
    params: Sequence[str],
    no_header: bool,
    names: str | None,
    sheet: str | None,
    settings: Sequence[str],
    **options: Any,
) -> None:
    """Look at a table, and write a short job for it that runs as it is.

    Columns of text go into the prompt. A column named gold_X becomes the field X, with its labels.

    \b
    Examples:
      batchgen init tickets.csv
      batchgen init 'reviews/*.parquet' --job reviews.yaml
      batchgen init contracts/
      batchgen init shop.duckdb --table orders
      batchgen init messages.txt --format tsv --no-header --names label,text
      batchgen init --query "FROM 'reviews.csv' WHERE lang = 'en'"
    """
    from batchgen.tools.starter import input_spec, write_starter

    options["sheet"] = int(sheet) if sheet and sheet.isdecimal() else sheet
    options["header"] = False if no_header else None
    options["names"] = None if names is None else [name.strip() for name in names.split(",")]
    spec = input_spec(source, {key: value for key, value in options.items() if value is not None}, settings)
    starter = write_starter(spec, Path(file), params=named(params), model=model, force=force)
    job = shlex.quote(starter.job)
    steps = {
        f"batchgen preview {job}": "see a few prompts and answers",
        f"batchgen plan {job} --estimate": "count the work and predict the time",
        f"batchgen run {job}": "answer every row",
    }
    steps |= {f"batchgen eval {job}": "score the answers"} if starter.gold_columns else {}
    steps |= {f"batchgen report {job}": "see the result on one page"}
    lines = [
        f"Wrote {starter.job}: {starter.model} reads {', '.join(starter.prompt_columns)} "
        f"and answers {', '.join(starter.fields)}."
    ]
    if nullable := ", ".join(starter.nullable_fields):
        lines.append(f"Empty gold is taken for the answer null, so these may be null: {nullable}.")
    if starter.gold_columns:
        lines.append("The table has gold, which can also teach the model: see `labels` in the job.")
    lines += ["Edit it to ask what you want to know. Then:", aligned(steps, 2)]
    terminal.result(asdict(starter), "\n".join(lines))
