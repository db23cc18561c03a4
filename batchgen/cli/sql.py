"""`batchgen sql`"""

import io
import json
import logging
import os
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.logs import printable
from batchgen.cli.options import named
from batchgen.cli.progress import FIRST_LINE_SECONDS, LINE_SECONDS
from batchgen.cli.terminal import Terminal, in_terminal
from batchgen.errors import JobError

if TYPE_CHECKING:
    from batchgen.io.batches import Spool

log = logging.getLogger(__name__)

_TABLE_ROWS = 1000
_EXIT_SECONDS = 0.5


@click.command("sql", short_help="Run SQL with models as functions.")
@click.argument("query", required=False)
@click.option("-f", "--file", metavar="FILE", help="Read the SQL from this file, or with - from a pipe.")
@click.option("-d", "--database", "--db", metavar="FILE", help="A DuckDB file. It is created if need be.")
@click.option("--read-only", is_flag=True, help="Open the database without the right to change it.")
@click.option("--model", metavar="NAME", help="The model of llm_choice, llm_bool and llm_json.")
@click.option("--job", "jobs", multiple=True, metavar="NAME=FILE", help="Make a job a function.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a key of every function.")
@click.option("--param", "params", multiple=True, metavar="NAME=VALUE", help="For $NAME, and for the jobs.")
@click.option("-o", "--output", metavar="PATH", help="Write the rows to .parquet, .arrow, .jsonl or .csv.")
@click.option(
    "--format",
    "layout",
    type=click.Choice(["table", "csv", "tsv", "jsonl"]),
    help="How to print the rows: by default a table on a terminal, and CSV elsewhere.",
)
@in_terminal
def command(
    terminal: Terminal,
    query: str | None,
    file: str | None,
    params: tuple[str, ...],
    layout: str | None,
    **options: Any,
) -> None:
    """Run SQL in DuckDB with models as functions, and print or write the last statement's rows.

    QUERY is the SQL itself, or a .sql file. A job with several variables needs their order, as in
    --job 'answer(passage, question)=qa.yaml'.

    \b
    Examples:
      batchgen sql "SELECT id, unnest(venue(text)) FROM 'reviews.csv'" --job venue=job.yaml
      batchgen sql "FROM reviews WHERE llm_bool('Is this a pub? ' || text)" -d shop.duckdb --model NAME
      batchgen sql nightly.sql --job venue=job.yaml --param day=2026-01-31 -o out/venues.parquet
    """
    values = named(params)
    if layout and (options["output"] or terminal.as_json):
        raise JobError("--format is for printed rows, so it goes with neither --output nor --json.")
    from batchgen.integrations.sql.script import Script, ScriptRun

    due = time.monotonic() + FIRST_LINE_SECONDS

    def watch() -> None:
        nonlocal due
        terminal.raise_if_stopped()
        if time.monotonic() > due and run.generated:
            due = time.monotonic() + LINE_SECONDS
            log.info("%s prompts answered", f"{run.generated:,}", extra={"figures": terminal.partial()})

    run = ScriptRun(Script(_text(query, file), params=values, **options), watch)
    terminal.partial = lambda: {"generated": run.generated}
    terminal.stop_message = "Stopped. Only a function with a `state` keeps its finished answers."
    click.get_current_context().call_on_close(lambda: _leave_promptly(terminal))

    with run.execute() as (rows, output):
        count = sum(batch.num_rows for batch in rows.batches([])) if rows else 0
        result: dict[str, Any] = {"rows": count, "generated": run.generated, "output": output}
        if output:
            log.info("%s in %s.", _rows(count), output, extra={"figures": result})
        elif rows and terminal.as_json:
            result["data"] = _records(rows)
        elif rows:
            _print(rows, count, layout or ("table" if sys.stdout.isatty() else "csv"))
        terminal.result(result)


def _text(query: str | None, file: str | None) -> str:
    from batchgen.text.encoding import decode

    if query is not None and file is not None:
        raise JobError("Give either a query or --file, not both.")
    if query is None and file is None and sys.stdin.isatty():
        raise JobError("There is no SQL to run. Give a query, or a file that holds one.")
    if query is not None and query != "-" and not query.lower().endswith(".sql"):
        return query
    if (name := file or query or "-") == "-":
        return decode(sys.stdin.buffer.read(), "Standard input")
    try:
        return decode(Path(name).expanduser().read_bytes(), name)
    except OSError as error:
        raise JobError(f"Cannot read {name}: {error.strerror}.") from error


def _leave_promptly(terminal: Terminal) -> None:
    """Python would wait for the engine's thread to finish loading weights that nobody needs any more."""
    if terminal.exit_code > 128:
        timer = threading.Timer(_EXIT_SECONDS, os._exit, [terminal.exit_code])
        timer.daemon = True
        timer.start()


def _print(rows: "Spool", count: int, layout: str) -> None:
    from batchgen.io.sinks.text_writers import write_delimited, write_json_lines
    from batchgen.io.specs import OutputSpec

    if layout == "table":
        _print_table(rows, count)
    elif layout == "jsonl":
        write_json_lines(sys.stdout.buffer, rows.batches())
    else:
        delimiter = "\t" if layout == "tsv" else ","
        spec = OutputSpec(path="-")
        write_delimited(sys.stdout.buffer, rows.schema, rows.batches(), spec, delimiter=delimiter)
    sys.stdout.flush()


def _print_table(rows: "Spool", count: int) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def cell(value: object) -> Text:
        if value is None:
            return Text("NULL", style="dim")
        return Text(printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))

    table = Table(*(Column(cell(name), overflow="fold") for name in rows.schema.names), box=box.SIMPLE_HEAD)
    for record in _records(rows, _TABLE_ROWS):
        table.add_row(*map(cell, record.values()))
    Console().print(table)
    if count > _TABLE_ROWS:
        log.warning("These are the first %s of %s. Pass --output for all.", f"{_TABLE_ROWS:,}", _rows(count))


def _records(rows: "Spool", limit: int | None = None) -> list[dict[str, Any]]:
    from batchgen.io.batches import first_rows
    from batchgen.io.sinks.text_writers import write_json_lines

    write_json_lines(lines := io.BytesIO(), first_rows(rows.batches(), limit))
    return [json.loads(line) for line in lines.getvalue().splitlines()]


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
