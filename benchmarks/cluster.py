"""What Ray workers gain on a job, and how many rows a second one driver can serve.

    python -m benchmarks.cluster extract.yaml:512 --pools 1 2 1+1
    python -m benchmarks.cluster --driver 200000

A pool of `1+1` is one decode worker and one prefill worker. Each worker has one core.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from batchgen.engine.core import Engine
from batchgen.engine.pages import PagePool
from batchgen.engine.request import Completion, Request
from batchgen.engine.scheduler import Limits
from batchgen.job.file import load_job
from batchgen.pipeline import runner
from batchgen.pipeline.progress import Options
from batchgen.summary import Summary
from benchmarks import scale
from benchmarks.measure import run_job
from benchmarks.workloads import job_and_rows


class InstantEngine(Engine):
    """The scale benchmark's scripted engine, with a GPU's batch sizes."""

    kernels_name, precision, state_bytes = "scripted", "none", 0

    def __init__(self, *_: object) -> None:
        super().__init__(self, PagePool(1), Limits(8192, 1024))
        self._scripted = scale.ScriptedEngine()

    def new_cache(self, num_pages: int, num_states: int = 0) -> None:
        return None

    def submit(self, request: Request) -> None:
        self._scripted.submit(request)
        self._ready += self._scripted.step()

    def step(self) -> list[Completion]:
        done, self._ready = self._ready, []
        return done


def driver(rows: int) -> dict[str, object]:
    """The workers share its cores, so the driver's own processor time is what counts."""
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(scale)
    marks: dict[str, tuple[float, float]] = {}

    def watch(summary: Summary) -> None:
        marks.setdefault(summary.phase, (time.process_time(), time.monotonic()))

    with tempfile.TemporaryDirectory() as folder:
        scale.write_table(Path(folder, "in.parquet"), rows)
        job = load_job(scale.job_in(Path(folder)) | {"cluster": {"workers": 2}})
        summary = runner.run_job(job, Options(watch=watch, start_engine=InstantEngine))
    assert summary.ok == rows
    busy, passed = (b - a for a, b in zip(marks["generating"], marks["publishing"], strict=True))
    return {
        "rows": rows,
        "rows_per_driver_second": round(rows / busy),
        "rows_per_second": round(rows / passed),
    }


def pools(job: Path, rows: int | None, names: list[str], rounds: int) -> list[dict[str, object]]:
    runs = {name: [] for name in names}
    for name in names * rounds:
        workers, _, prefill = name.partition("+")
        settings = [
            f"cluster.workers={workers}",
            f"cluster.prefill_workers={prefill or 0}",
            "engine.threads=1",
        ]
        with tempfile.TemporaryDirectory() as folder:
            runs[name].append(run_job(job, rows, settings, Path(folder)))
    first = runs[names[0]]
    return [
        {
            "pool": name,
            "rows_per_second": [round(each.rows_per_second, 2) for each in own],
            "speed": round(
                statistics.median(
                    a.rows_per_second / b.rows_per_second for a, b in zip(own, first, strict=True)
                ),
                3,
            ),
            "computed_tokens": round(
                own[0].summary["computed_tokens"] / first[0].summary["computed_tokens"], 3
            ),
            "busy_shares": [
                [
                    round(each["busy_seconds"] / run.summary["run_seconds"], 3)
                    for each in run.summary["workers"]
                ]
                for run in own
            ],
            "same_output": all(each.table == first[0].table for each in own),
        }
        for name, own in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", type=job_and_rows, metavar="JOB[:ROWS]")
    parser.add_argument("--pools", nargs="+", default=["1", "2"], help="figures are relative to the first")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--driver", type=int, metavar="ROWS")
    arguments = parser.parse_args()
    if arguments.driver:
        print(json.dumps(driver(arguments.driver)))
    for job, rows in arguments.jobs:
        for line in pools(job, rows, arguments.pools, arguments.rounds):
            print(json.dumps({"job": job.stem} | line), flush=True)


if __name__ == "__main__":
    main()
