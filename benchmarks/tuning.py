"""Tunes a job's model on some labels, and sets the tuned job beside the job as it was.

python -m benchmarks.tuning spans.yaml spans_labels.parquet --labels 2000 [--no-examples]
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

from batchgen.job.file import load_job
from batchgen.quality.scoring import evaluate
from benchmarks.measure import in_folder, run_job, run_with_peak
from benchmarks.models import pinned_settings
from benchmarks.workloads import job_and_rows

LEAST_F1, MOST_MINUTES = 0.80, 30


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def tune(job: Path, settings: list[str], options: list[str], folder: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "batchgen", "tune", str(job), "--adapter", str(folder / "adapter")]
    started = processor_seconds()
    stdout, peak = run_with_peak([*command, "--json", *options, *(f"--set={each}" for each in settings)])
    minutes = (processor_seconds() - started) / 60
    return json.loads(stdout) | {"processor_minutes": round(minutes, 1), "peak_gb": round(peak / 1e9, 2)}


def score(job: Path, rows: int | None, settings: list[str], folder: Path) -> dict[str, Any]:
    """The job has no `labels` here, so that the model answers every row."""
    started = processor_seconds()
    run = run_job(job, rows, settings, folder)
    seconds = processor_seconds() - started
    scores = evaluate(load_job(job, settings=in_folder(settings, folder)))
    return {
        "rows": run.summary["rows"],
        "accuracy": round(scores.accuracy, 3),
        "f1": scores.f1 and round(scores.f1, 3),
        "f1_by_field": {name: each.f1 and round(each.f1, 3) for name, each in scores.fields.items()},
        "rows_per_second": round(run.rows_per_second, 1),
        "processor_seconds": round(seconds, 1),
        "computed_tokens_per_row": round(run.summary["computed_tokens"] / run.summary["rows"], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", type=job_and_rows, metavar="JOB[:ROWS]")
    parser.add_argument("table", type=Path, metavar="LABELS")
    parser.add_argument("--labels", default="2000", metavar="N", help="how many of them to use")
    parser.add_argument("--no-examples", action="store_true")
    parser.add_argument("--folder", type=Path, help="keeps the adapter and outputs, and resumes from there")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    job, rows = arguments.job
    settings = pinned_settings(job, arguments.set)
    options = ["--limit", arguments.labels, *["--no-examples"] * arguments.no_examples]
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).absolute()
        tuning = tune(job, [*settings, f"labels={arguments.table}"], options, folder)
        print(json.dumps({"tuning": tuning}), flush=True)
        tuned = [*settings, f"model.adapter={folder / 'adapter'}", *["examples=[]"] * arguments.no_examples]
        after = score(job, rows, tuned, folder / "after")
        print(json.dumps({"after": after}), flush=True)
        before = score(job, rows, settings, folder / "before")
        print(json.dumps({"before": before}), flush=True)
    met = {
        "f1": (after["f1"] or 0) >= LEAST_F1,
        # Two cores take no longer than the processor time. A resumed tuning's whole time is not known.
        "time": tuning["processor_minutes"] <= MOST_MINUTES
        if tuning["new_steps"] == tuning["steps"]
        else None,
        "speed": after["rows_per_second"] >= before["rows_per_second"],
        "tokens": after["computed_tokens_per_row"] <= before["computed_tokens_per_row"],
    }
    print(json.dumps({"targets_met": met}))


if __name__ == "__main__":
    main()
