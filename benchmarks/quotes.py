"""A job with and without `x-quote` on all its fields: exactness, accuracy, time and tokens.

    python -m benchmarks.quotes docqa.yaml --column passage --input docqa.parquet docqa_zh.parquet
    python -m benchmarks.quotes spans.yaml --column text --rows 150

Rows that share the column's cell are taken together. The two runs take turns, as in `benchmarks.against`.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen.job.file import load_job
from batchgen.questions.binding import load_formats
from benchmarks.against import HERE, SuspendedRun, finish_in_turns
from benchmarks.measure import accuracy


def first_cells(table: pa.Table, column: str, rows: int) -> pa.Table:
    """All the rows of the first few distinct cells."""
    cells, count = [], 0
    for each in table[column].value_counts().to_pylist():
        if count >= rows:
            break
        cells.append(each["values"])
        count += each["counts"]
    return table.filter(pc.is_in(table[column], pa.array(cells, table[column].type)))


def exact_share(table: pa.Table, fields: list[str], column: str) -> float:
    """Of the values that are not NULL, those at their `_spans`, or with none, anywhere in the cell."""
    verdicts = []
    for row in table.to_pylist():
        at = {span["path"]: row[column][span["start"] : span["end"]] for span in row.get("_spans") or ()}
        for name in fields:
            if (value := row[name]) is not None:
                verdicts.append(at.get(f"/{name}") == value if "_spans" in row else value in row[column])
    return sum(verdicts) / max(len(verdicts), 1)


def recall(table: pa.Table, fields: list[str]) -> float:
    """Of the gold values that are not NULL, those that were matched."""
    pairs = [(row[name], row[f"gold_{name}"]) for row in table.to_pylist() for name in fields]
    verdicts = [answer == gold for answer, gold in pairs if gold is not None]
    return sum(verdicts) / max(len(verdicts), 1)


def compare(job: Path, table: pa.Table, column: str, settings: list[str]) -> Iterator[dict[str, object]]:
    fields = [field.name for field in load_formats(load_job(job))[None].fields]
    quotes = [f"schema.properties.{name}.x-quote={column}" for name in fields]
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, source := Path(folder, "rows.parquet"))
        runs = {
            form: SuspendedRun(HERE, job, None, [*settings, *own, f"input={source}"], Path(folder, form))
            for form, own in (("free", []), ("quoted", quotes))
        }
        finish_in_turns(list(runs.values()))
        for form, run in runs.items():
            output = pq.read_table(run.output)
            yield {
                "form": form,
                "exact": round(exact_share(output, fields, column), 4),
                "accuracy": round(accuracy(output) or 0, 4),
                "recall": round(recall(output, fields), 4),
                "seconds": round(run.seconds, 2),
            } | {key: run.logged[key] for key in ("rows", "ok", "computed_tokens", "output_tokens")}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", type=Path)
    parser.add_argument("--column", required=True, help="the one to quote")
    parser.add_argument("--rows", type=int, default=sys.maxsize)
    parser.add_argument("--input", nargs="+", help="Parquet files beside the job, in place of its own")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    job, column = arguments.job, arguments.column
    for name in arguments.input or [load_job(job).input.path]:
        table = first_cells(pq.read_table(job.parent / name), column, arguments.rows)
        for found in compare(job, table, column, arguments.set):
            print(json.dumps({"input": name} | found), flush=True)


if __name__ == "__main__":
    main()
