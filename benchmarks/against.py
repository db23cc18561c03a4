"""Whether this checkout gives the same answers as another, or as itself without a setting, and how fast.

    python -m benchmarks.against --checkout ../release classify.yaml extract.yaml:512
    python -m benchmarks.against --change model.quantize=int8 classify.yaml

The other checkout needs its kernels built. The two runs take turns of a quarter of a second, and each is
suspended during the other's. So the machine's drift touches both alike, and a difference of 1% shows.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.measure import accuracy, in_folder
from benchmarks.models import pinned_settings
from benchmarks.workloads import job_parser

TURN_SECONDS = 0.25
_POLL_SECONDS = 0.01
HERE = Path(__file__).parents[1]


class SuspendedRun:
    """Its clock counts its own turns, while it is planning, generating or publishing."""

    def __init__(
        self, checkout: Path, job: Path, rows: int | None, settings: list[str], folder: Path
    ) -> None:
        folder.mkdir()
        self.seconds, self.output = 0.0, folder / "out.parquet"
        self.logged: dict[str, Any] = {}  # the last value of each key in its log
        self._unfinished = b""  # a line of it may arrive in pieces
        command = [sys.executable, "-P", "-m", "batchgen", "run", str(job), "--log-format=json"]
        command += [f"--set={each}" for each in in_folder(pinned_settings(job, settings), folder)]
        command += ["--limit", str(rows)] if rows else []
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        self.process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE)
        os.set_blocking(self.process.stderr.fileno(), False)
        self.process.send_signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        mark = start = time.perf_counter()
        while mark - start < TURN_SECONDS and self.process.poll() is None:
            time.sleep(_POLL_SECONDS)
            before, mark = mark, time.perf_counter()
            self.seconds += (mark - before) * (
                self.logged.get("phase") in ("planning", "generating", "publishing")
            )
            *lines, self._unfinished = (self._unfinished + (self.process.stderr.read() or b"")).split(b"\n")
            for line in lines:
                self.logged |= json.loads(line)
        self.process.send_signal(signal.SIGSTOP)
        if self.process.returncode:
            sys.exit(f"{self.process.args} ended with {self.process.returncode}")


def finish_in_turns(runs: list[SuspendedRun]) -> None:
    try:
        while left := [run for run in runs if run.process.poll() is None]:
            for run in left:
                run.take_turn()
    finally:
        for run in runs:
            run.process.kill()


def compare(
    other: Path, job: Path, rows: int | None, settings: list[str], changes: list[str]
) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            SuspendedRun(HERE, job, rows, [*settings, *changes], Path(folder, "this")),
            SuspendedRun(other, job, rows, settings, Path(folder, "other")),
        ]
        finish_in_turns(runs)
        ours, theirs = (pq.read_table(run.output) for run in runs)
    return {
        "job": job.stem,
        "rows": ours.num_rows,
        "rows_that_differ": sum(a != b for a, b in zip(ours.to_pylist(), theirs.to_pylist(), strict=True)),
        "accuracy": [accuracy(ours), accuracy(theirs)],
        "rows_per_second": [round(ours.num_rows / run.seconds, 2) for run in runs],
        "speed": round(runs[1].seconds / runs[0].seconds, 3),
    }


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--checkout", type=Path, default=HERE)
    parser.add_argument(
        "--change", action="append", default=[], metavar="KEY=VALUE", help="for this one alone"
    )
    arguments = parser.parse_args()
    for job, rows in arguments.jobs:
        print(json.dumps(compare(arguments.checkout, job, rows, arguments.set, arguments.change)), flush=True)


if __name__ == "__main__":
    main()
