"""What confidence, calibration and the time estimate are worth on job files that have gold columns.

python -m benchmarks.quality extract.yaml:256 --only auroc --set model=HuggingFaceTB/SmolLM2-360M-Instruct
python -m benchmarks.quality classify.yaml:1024 extract.yaml:256 --only calibration
python -m benchmarks.quality classify.yaml:1024 extract.yaml:512 docqa.yaml --only cost --only estimate

`auroc` and `calibration` do not depend on load. `cost` and `estimate` need a quiet machine.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.job.file import load_job
from batchgen.quality.scoring import Evaluation, evaluate
from benchmarks.measure import in_folder, run_job
from benchmarks.models import pinned_settings
from benchmarks.workloads import job_parser


@dataclass(frozen=True)
class Trial:
    """Each run and plan starts from an empty state."""

    job: Path
    rows: int | None
    settings: list[str]
    repeats: int

    def seconds(self, *settings: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            done = run_job(self.job, self.rows, [*self.settings, *settings], Path(folder))
        return float(done.summary["run_seconds"])

    def score(self, *settings: str) -> Evaluation:
        every = [*self.settings, *settings]
        with tempfile.TemporaryDirectory() as folder:
            run_job(self.job, self.rows, every, Path(folder))
            return evaluate(load_job(self.job, settings=in_folder(every, Path(folder))))

    def predicted_seconds(self) -> float:
        command = [sys.executable, "-m", "batchgen", "plan", str(self.job), "--estimate", "--json", "--quiet"]
        command += ["--limit", str(self.rows)] if self.rows else []
        with tempfile.TemporaryDirectory() as folder:
            command += [f"--set={setting}" for setting in in_folder(self.settings, Path(folder))]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
        return float(json.loads(done.stdout)["estimate"]["run_seconds"])


def auroc(trial: Trial) -> dict[str, Any]:
    score = trial.score("confidence=true")
    return {
        "cells": score.cells,
        "accuracy": _rounded(score.accuracy),
        "auroc": _rounded(score.auroc),
        "auroc_by_field": {name: _rounded(field.auroc) for name, field in score.fields.items()},
        "kept_and_accuracy": {
            t.confidence: [_rounded(t.kept), _rounded(t.accuracy)] for t in score.thresholds
        },
    }


def calibration(trial: Trial) -> dict[str, Any]:
    scores = {
        name: trial.score(f"calibrate={on}") for name, on in (("plain", "false"), ("calibrated", "true"))
    }
    return {
        name: {
            "accuracy": _rounded(score.accuracy),
            "by_field": {field: _rounded(each.accuracy) for field, each in score.fields.items()},
        }
        for name, score in scores.items()
    }


def cost(trial: Trial) -> dict[str, Any]:
    """The runs alternate, so that a drift in the machine's speed falls on both."""
    pairs = [
        (trial.seconds("confidence=false"), trial.seconds("confidence=true")) for _ in range(trial.repeats)
    ]
    return {
        "seconds_without_and_with": pairs,
        "speed_lost": _rounded(statistics.median(1 - plain / rated for plain, rated in pairs)),
    }


def estimate(trial: Trial) -> dict[str, Any]:
    pairs = [(trial.predicted_seconds(), trial.seconds()) for _ in range(trial.repeats)]
    return {
        "seconds_predicted_and_real": pairs,
        "error": [_rounded(predicted / real - 1) for predicted, real in pairs],
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)


def main() -> None:
    measures = {each.__name__: each for each in (auroc, calibration, cost, estimate)}
    parser = job_parser(__doc__)
    parser.add_argument("--only", action="append", choices=list(measures))
    parser.add_argument("--repeats", type=int, default=3, help="for cost and estimate")
    arguments = parser.parse_args()
    for job, rows in arguments.jobs:
        for name in arguments.only or measures:
            result = measures[name](Trial(job, rows, pinned_settings(job, arguments.set), arguments.repeats))
            print(json.dumps({"job": job.stem, "rows": rows, "measure": name, **result}), flush=True)


if __name__ == "__main__":
    main()
