"""A job with and without `x-quote` on all its fields: exactness, accuracy, processor time and tokens.

    python -m benchmarks.quotes docqa.yaml --column passage --input docqa.parquet docqa_zh.parquet
    python -m benchmarks.quotes spans.yaml --column text --rows 150

Rows that share the column's cell are taken together. Both forms run in this process, on one loaded model.
They take turns step by step, so that both meet the same noise.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from batchgen.questions.binding import load_formats
from benchmarks.measure import accuracy, in_folder
from benchmarks.models import pinned_settings


class Turns:
    """Lets one thread run at a time, the one that has had the least processor time."""

    def __init__(self) -> None:
        self.seconds: dict[object, float] = {}
        self._waiting: set[object] = set()
        self._since: float | None = None  # when the running thread's turn began
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, name: object) -> Iterator[None]:
        self.seconds[name] = 0.0
        with self._changed:
            self._wait(name)
        try:
            yield
        finally:
            with self._changed:
                self._end(name)

    def give_way(self, name: object) -> None:
        with self._changed:
            self._end(name)
            self._wait(name)

    def _wait(self, name: object) -> None:
        self._waiting.add(name)
        self._changed.wait_for(
            lambda: self._since is None and name == min(self._waiting, key=self.seconds.get)
        )
        self._waiting.remove(name)
        self._since = time.process_time()

    def _end(self, name: object) -> None:
        self.seconds[name] += time.process_time() - self._since
        self._since = None
        self._changed.notify_all()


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


def measure(
    job: Path, table: pa.Table, column: str, settings: list[str], turns: Turns, quoted: bool
) -> dict[str, object]:
    fields = [field.name for field in load_formats(load_job(job))[None].fields]
    quotes = [f"schema.properties.{name}.x-quote={column}" for name in fields if quoted]
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, source := Path(folder, "rows.parquet"))
        loaded = load_job(job, settings=in_folder([*settings, *quotes, f"input={source}"], Path(folder)))
        with turns.taking(quoted):
            summary = run_job(loaded, Options(watch=lambda _: turns.give_way(quoted)))
        output = pq.read_table(Path(folder, "out.parquet"))
    return {
        "x-quote": quoted,
        "rows": output.num_rows,
        "ok": summary.ok,
        "exact": round(exact_share(output, fields, column), 4),
        "accuracy": round(accuracy(output) or 0, 4),
        "recall": round(recall(output, fields), 4),
        "cpu_seconds": round(turns.seconds[quoted], 2),
        "computed_tokens": summary.computed_tokens,
        "output_tokens": summary.output_tokens,
    }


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
    settings = pinned_settings(job, arguments.set)
    for number, name in enumerate(arguments.input or [load_job(job).input.path]):
        table = first_cells(pq.read_table(job.parent / name), column, arguments.rows)
        if number == 0:  # so that neither form pays for loading the model, or for indexing its vocabulary
            measure(job, table.slice(0, 1), column, settings, Turns(), quoted=True)
        with ThreadPoolExecutor(2) as threads:
            for found in threads.map(partial(measure, job, table, column, settings, Turns()), (False, True)):
                print(json.dumps({"input": name} | found), flush=True)


if __name__ == "__main__":
    main()
