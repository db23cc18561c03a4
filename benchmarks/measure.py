"""Runs a job as a user would, in a process of its own, and scores what it wrote."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.job.file import load_job
from batchgen.questions.binding import load_formats
from benchmarks.models import pinned_settings


@dataclass(frozen=True)
class Measured:
    summary: dict[str, Any]
    peak_bytes: int
    table: pa.Table

    @property
    def rows_per_second(self) -> float:
        return float(self.summary["rows"] / self.summary["run_seconds"])


def run_job(job: Path, rows: int | None, settings: Sequence[str], folder: Path) -> Measured:
    """Its output and state go to `folder`, and no stored answer is used."""
    command = [sys.executable, "-m", "batchgen", "run", str(job), "--json", "--quiet", "--fresh"]
    command += [f"--set={setting}" for setting in in_folder(pinned_settings(job, settings), folder)]
    stdout, peak = run_with_peak([*command, *(["--limit", str(rows)] if rows else [])])
    summary = json.loads(stdout)
    return Measured(summary, peak, pq.read_table(summary["output"]))


def in_folder(settings: Sequence[str], folder: Path) -> list[str]:
    return [*settings, f"output={folder}/out.parquet", f"state={folder}/state", "max_error_rate=1"]


def run_with_peak(command: Sequence[str]) -> tuple[str, int]:
    """A command's standard output, and its greatest resident size in bytes."""
    # Linux starts a child's peak at its parent's size, so a small process stands between the two.
    launcher = (
        "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
    )
    done = subprocess.run(
        [sys.executable, "-c", launcher, *command], stdout=subprocess.PIPE, text=True, check=True
    )
    stdout, _, peak = done.stdout.rstrip().rpartition("\n")
    return stdout, int(peak) * (1 if os.uname().sysname == "Darwin" else 1024)


def valid_share(job: Path, table: pa.Table) -> float | None:
    """Checked against the job's schema, by another validator than batchgen's. None with no object schema."""
    answer_format = load_formats(load_job(job)).get(None)
    schema = answer_format.json_schema if answer_format else None
    if not isinstance(schema, dict) or "properties" not in schema:
        return None
    validator = jsonschema.validators.validator_for(schema)(schema)
    required = schema.get("required", ())
    valid = 0
    for row in table.select([*schema["properties"], "_status"]).to_pylist():
        answered = row.pop("_status") in ("ok", "truncated")
        answer = {name: value for name, value in row.items() if value is not None or name in required}
        valid += answered and validator.is_valid(json.loads(json.dumps(answer, default=str)))
    return valid / max(table.num_rows, 1)


def accuracy(table: pa.Table) -> float | None:
    """The share of cells that equal their `gold_` column's."""
    names = [name for name in table.column_names if f"gold_{name}" in table.column_names]
    pairs = [
        pair
        for name in names
        for pair in zip(table[name].to_pylist(), table[f"gold_{name}"].to_pylist(), strict=True)
    ]
    return sum(answer == gold for answer, gold in pairs) / len(pairs) if pairs else None
