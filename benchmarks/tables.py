"""Time and memory of reading a large Delta Lake table, Iceberg table and workbook.

    python -m benchmarks.tables

Each is opened as a job's input and read through once, in a process of its own. A row has an id, a number,
a date and about 400 characters of text. The lake tables are written in ten appends and a delete.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen.io.sinks.opening import open_sink
from batchgen.io.sources.opening import open_source
from batchgen.io.specs import InputSpec, OutputSpec

LAKE_ROWS, SHEET_ROWS, DELETED = 1_000_000, 200_000, 1_000


def reviews(first: int, count: int) -> pa.Table:
    rng = np.random.default_rng(first)
    words = pa.array([f"word{number}" for number in range(20_000)]).take(
        rng.integers(20_000, size=42 * count)
    )
    return pa.table(
        {
            "id": np.arange(first, first + count),
            "price": rng.integers(10_000, size=count) / 100,
            "day": pa.array(rng.integers(19_000, 20_000, count, dtype=np.int32)).cast(pa.date32()),
            "text": pc.binary_join(pa.ListArray.from_arrays(np.arange(count + 1) * 42, words), " "),
        }
    )


def write_inputs(folder: Path) -> dict[str, int]:
    """Each input's path, and its number of rows."""
    from deltalake import DeltaTable, write_deltalake
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("benchmark", uri="sqlite://", warehouse=folder.as_uri())
    catalog.create_namespace("lake")
    iceberg = catalog.create_table("lake.iceberg", reviews(0, 1).schema)
    step = (LAKE_ROWS + DELETED) // 10
    for first in range(0, 10 * step, step):
        write_deltalake(folder / "lake" / "delta", rows := reviews(first, step), mode="append")
        iceberg.append(rows)
    for table in (iceberg, DeltaTable(folder / "lake" / "delta")):
        table.delete(f"id < {DELETED}")
    rows = reviews(0, SHEET_ROWS)
    sink = open_sink(OutputSpec(path="book.xlsx"), base=folder, key=None, scratch=folder)
    sink.publish(rows.schema, rows.to_batches(8192), {})
    return {"lake/delta": LAKE_ROWS, "lake/iceberg": LAKE_ROWS, "book.xlsx": SHEET_ROWS}


def read_through(folder: Path, path: str) -> dict[str, float]:
    start = time.perf_counter()
    source = open_source(InputSpec(path=path), base=folder, params={}, scratch=folder / "scratch", limit=None)
    rows = sum(batch.num_rows for batch in source.batches(source.schema.names))
    return {"rows": rows, "seconds": round(time.perf_counter() - start, 1)}


def main() -> None:
    if len(sys.argv) == 3:
        print(json.dumps(read_through(Path(sys.argv[1]), sys.argv[2])))
        return
    from benchmarks.measure import run_with_peak

    with tempfile.TemporaryDirectory() as folder:
        for path, rows in write_inputs(Path(folder)).items():
            printed, peak = run_with_peak([sys.executable, "-m", "benchmarks.tables", folder, path])
            result = json.loads(printed)
            if result["rows"] != rows:
                raise SystemExit(f"{path} gave {result['rows']} rows, and has {rows}.")
            print(json.dumps({"input": path, **result, "peak_gb": round(peak / 1e9, 2)}), flush=True)


if __name__ == "__main__":
    main()
