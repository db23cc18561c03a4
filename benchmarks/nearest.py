"""A job's accuracy and cost when each row is shown its nearest labelled rows; or the search alone, at scale.

    python -m benchmarks.nearest classify.yaml --labels classify_labels.parquet --nearest 8
    python -m benchmarks.nearest --search 1000000

Rows that have a label of their own are left out of the accuracy.
"""

import argparse
import json
import resource
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.compute as pc

from batchgen.learning.embedder import LENGTH
from batchgen.learning.nearest import Search
from benchmarks.measure import accuracy, run_job
from benchmarks.models import EMBEDDER, REVISIONS
from benchmarks.workloads import job_and_rows


def measure(job: Path, rows: int | None, settings: list[str], folder: Path) -> dict[str, object]:
    run = run_job(job, rows, [f"embedder={EMBEDDER}@{REVISIONS[EMBEDDER]}", *settings], folder)
    answered, summary = run.table.filter(pc.equal(run.table["_source"], "model")), run.summary
    return {
        "model": summary["model"],
        "rows": answered.num_rows,
        "accuracy": round(accuracy(answered), 4),
        "computed_tokens_per_row": round(summary["computed_tokens"] / summary["generated"], 1),
        "peak_gb": round(run.peak_bytes / 1e9, 2),
    }


def search(labels: int, queries: int = 1024) -> dict[str, object]:
    """Among random vectors of the default embedder's width, since the time depends only on their number."""
    generator = np.random.default_rng(0)

    def embed(texts: list[str]) -> np.ndarray:
        most = int(LENGTH * (3 / 384) ** 0.5)
        return generator.integers(-most, most, (len(texts), 384), np.int16)

    with tempfile.TemporaryDirectory() as folder:
        embedder = SimpleNamespace(
            embed=embed, watch=lambda: None, lock=threading.Lock(), folders=lambda name: [Path(folder)]
        )
        index = Search([str(number) for number in range(labels)], 9, embedder)
        index.nearest(["first"])
        start = time.process_time()
        index.nearest([f"row {number}" for number in range(queries)])
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"labels": labels, "rows_per_cpu_second": round(queries / seconds), "peak_gb": round(peak, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", type=job_and_rows, metavar="JOB[:ROWS]")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--labels")
    parser.add_argument("--nearest", type=int, default=8)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="for the state, so that embeddings are reused"
    )
    parser.add_argument("--search", type=int, metavar="LABELS")
    arguments = parser.parse_args()
    if arguments.search:
        print(json.dumps(search(arguments.search)))
    settings = [f"labels={arguments.labels}", f"labels.nearest={arguments.nearest}", *arguments.set]
    for job, rows in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(job, rows, settings, arguments.keep or Path(folder))), flush=True)


if __name__ == "__main__":
    main()
