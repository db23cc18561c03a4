"""Speed, validity, accuracy and memory of job files, each against its ceiling.

python -m benchmarks.workloads classify.yaml:1024 extract.yaml:512 docqa.yaml
"""

import argparse
import json
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from batchgen.job.file import load_job
from batchgen.model.language_model import find_model
from benchmarks.ceiling import MatrixRates, layer_flops
from benchmarks.fewest import fewest_tokens
from benchmarks.measure import accuracy, in_folder, run_job, valid_share
from benchmarks.models import pinned_settings


def measure(job: Path, rows: int | None, settings: list[str], repeats: int) -> dict[str, Any]:
    loaded = load_job(job, settings=settings)
    config = find_model(loaded.model, loaded.base).config
    matrices = MatrixRates(config)
    rates, runs = [matrices.measure()], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(repeats):
            runs.append(run_job(job, rows, settings, Path(folder)))
            rates.append(matrices.measure())
        summary, table = runs[0].summary, runs[0].table
        fewest = (
            fewest_tokens(load_job(job, settings=in_folder(settings, Path(folder))), rows) / summary["rows"]
        )
    best = [max(*before.values(), *after.values()) for before, after in pairwise(rates)]
    ceilings = [rate / layer_flops(config) / fewest for rate in best]
    return {
        "job": job.stem,
        "rows": summary["rows"],
        "kernels": f"{summary['kernels']} {summary['precision']}",
        "rows_per_second": [round(run.rows_per_second, 2) for run in runs],
        "gflops": {name: [round(rate[name] / 1e9) for rate in rates] for name in rates[0]},
        "ceiling": round(statistics.median(ceilings), 2),
        "share_of_ceiling": [
            round(run.rows_per_second / top, 3) for run, top in zip(runs, ceilings, strict=True)
        ],
        "fewest_tokens_per_row": round(fewest, 2),
        "computed_tokens_per_row": round(summary["computed_tokens"] / summary["rows"], 2),
        "valid": valid_share(job, table),
        "accuracy": accuracy(table),
        "load_seconds": round(min(run.summary["load_seconds"] for run in runs), 2),
        "peak_gb": round(max(run.peak_bytes for run in runs) / 1e9, 2),
    }


def job_and_rows(text: str) -> tuple[Path, int | None]:
    path, _, rows = text.rpartition(":")
    return (Path(path), int(rows)) if rows.isdigit() else (Path(text), None)


def job_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="+", type=job_and_rows, metavar="JOB[:ROWS]")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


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
