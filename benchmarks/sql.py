"""A job as a SQL function against `batchgen run`: their speeds, and whether their answers are the same.

python -m benchmarks.sql extract.yaml:512

Each side runs in a process of its own with no stored answers, and they take turns. Both are timed from
reading the input to writing a Parquet file, less the time for imports, the tokenizer and the weights.
"""

import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.integrations.sql import register
from batchgen.io.duck import identifier, literal
from batchgen.job.file import load_job
from batchgen.model.language_model import find_model
from batchgen.pipeline.workspace import open_workspace
from benchmarks.measure import in_folder, run_job
from benchmarks.models import pinned_settings
from benchmarks.workloads import job_parser


def measure(job: Path, rows: int | None, settings: list[str], repeats: int) -> dict[str, Any]:
    by_run, by_sql, same = [], [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        columns = export_input(job, rows, settings, folder)
        for _ in range(repeats):
            run = run_job(job, rows, settings, folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds = process.submit(time_query, job, settings, columns, folder).result()
            table = pq.read_table(folder / "sql.parquet")
            by_run.append(run.rows_per_second)
            by_sql.append(table.num_rows / seconds)
            same.append(same_rows(table, run.table))
    return {
        "job": job.stem,
        "rows": table.num_rows,
        "run_rows_per_second": [round(speed, 2) for speed in by_run],
        "sql_rows_per_second": [round(speed, 2) for speed in by_sql],
        "ratio": round(statistics.median(sql / run for sql, run in zip(by_sql, by_run, strict=True)), 3),
        "same_rows": min(same),
        "same_answers": min(same) == table.num_rows,
    }


def export_input(job: Path, rows: int | None, settings: list[str], folder: Path) -> list[str]:
    """Writes the columns that the prompt uses to in.parquet, whatever the job's input is."""
    with open_workspace(load_job(job, settings=in_folder(settings, folder)), limit=rows) as work:
        columns = list(
            dict.fromkeys(column for prompter in work.prompters for column in prompter.wording.columns)
        )
        pq.write_table(pa.Table.from_batches(work.tables.source.batches(columns)), folder / "in.parquet")
    return columns


def time_query(job: Path, settings: list[str], columns: list[str], folder: Path) -> float:
    loaded = load_job(job, settings=[*settings, "state=null"])
    assert find_model(loaded.model, loaded.base).vocabulary  # a run books this as loading too
    source, target = (literal(str(folder / name)) for name in ("in.parquet", "sql.parquet"))
    start = time.monotonic()
    with duckdb.connect() as con:
        con.execute("SET enable_progress_bar = false")
        activity = register(con, "answer", loaded, args=columns)
        call = f"answer({', '.join(map(identifier, columns))})"
        con.execute(f"COPY (SELECT v.* FROM (SELECT {call} AS v FROM {source})) TO {target}")
    return time.monotonic() - start - activity.load_seconds


def same_rows(by_sql: pa.Table, by_run: pa.Table) -> int:
    """A skipped row is NULL throughout in SQL."""
    pairs = zip(by_sql.to_pylist(), by_run.select(by_sql.column_names).to_pylist(), strict=True)
    return sum(sql == run or (sql["_status"], run["_status"]) == (None, "skipped") for sql, run in pairs)


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for job, rows in arguments.jobs:
        print(
            json.dumps(measure(job, rows, pinned_settings(job, arguments.set), arguments.repeats)), flush=True
        )


if __name__ == "__main__":
    main()
