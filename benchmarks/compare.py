"""Runs job files through batchgen and through other engines, on the same rows and in turn.

    python -m benchmarks.compare extract.yaml:512 --peer vllm=VENV/bin/python --peer openvino=VENV/bin/python

A peer is used if it is named with its Python, or is installed beside batchgen. It gets the very prompts
that batchgen's model does, in the table's order, with greedy decoding, the schema and its prefix cache.
"""

import argparse
import importlib.util
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
import psutil
import pyarrow as pa

from batchgen.job.file import load_job
from batchgen.job.locations import user_cache
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.tools.preview import preview
from benchmarks.ceiling import MatrixRates, layer_flops
from benchmarks.fewest import fewest_tokens
from benchmarks.measure import accuracy, in_folder, run_job, valid_share
from benchmarks.models import pinned_settings
from benchmarks.workloads import job_parser

MODULES = {"vllm": "vllm", "openvino": "openvino_genai"}
INT8 = "batchgen int8"


@dataclass(frozen=True)
class Result:
    rows_per_second: float
    valid: float | None
    accuracy: float | None
    startup_seconds: float
    peak_gb: float
    answer_characters: float | None  # a row, for free text, where engines may stop at different places


class Contest:
    def __init__(self, file: Path, rows: int | None, settings: list[str], folder: Path) -> None:
        self._file, self._rows, self._settings, self._folder = file, rows, settings, folder
        self.job = load_job(file, settings=in_folder(settings, folder))
        asked = [row.prompts[0] for row in preview(self.job, rows or sys.maxsize, answers=False).rows]
        with inspect_workspace(self.job, limit=rows) as work:
            [question] = (prompter.question for prompter in work.prompters)
            self._input = pa.Table.from_batches(
                work.tables.source.batches(work.tables.source.schema.names)
            ).to_pylist()
        self.config, checkpoint = question.model.config, question.model.checkpoint
        longest = max(each.tokens for each in asked) + question.compiled.constraint.max_tokens
        self._task = {
            "model": str(checkpoint.folder),  # by its name, a peer would load the newest revision
            "converted": str(user_cache() / "openvino" / question.model.identity.replace("/", "--")),
            "prompts": [each.prompt for each in asked],
            "schema": question.format.json_schema if self.job.forms else None,
            "max_tokens": question.compiled.constraint.max_tokens,
            "context": min(self.config.context_length, max(2048, longest)),
        }

    def ours(self, *settings: str) -> Result:
        every = [*self._settings, *settings]
        began = time.perf_counter()
        run_job(
            self._file, 1, [*every, "max_tokens=1"] if not self.job.forms else every, self._folder / "one"
        )
        startup = time.perf_counter() - began
        done = run_job(self._file, self._rows, every, self._folder)
        texts = None if self.job.forms else done.table["result"].to_pylist()
        scores = valid_share(self._file, done.table), accuracy(done.table)
        return Result(done.rows_per_second, *scores, startup, done.peak_bytes / 1e9, _mean_length(texts))

    def peer(self, name: str, python: str, options: dict[str, Any]) -> Result:
        task, result = self._folder / "task.json", self._folder / "result.json"
        task.write_text(json.dumps(self._task | {"options": options}))
        peak = _run_and_watch([python, "-P", str(Path(__file__).with_name("peer.py")), name, task, result])
        done = json.loads(result.read_text())
        texts, schema = done["answers"], self._task["schema"]
        valid = right = None
        if schema:
            values = [_parsed(text, schema) for text in texts]
            valid = sum(value is not None for value in values) / len(values)
            names = [name for name in schema.get("properties", ()) if f"gold_{name}" in self._input[0]]
            cells = [
                value is not None and value.get(name) == row[f"gold_{name}"]
                for value, row in zip(values, self._input, strict=True)
                for name in names
            ]
            right = statistics.fmean(cells) if cells else None
        length = None if schema else _mean_length(texts)
        return Result(len(texts) / done["seconds"], valid, right, done["startup"], peak / 1e9, length)


def _mean_length(texts: list[str] | None) -> float | None:
    return statistics.fmean(len(text or "") for text in texts) if texts else None


def _parsed(text: str, schema: dict[str, Any]) -> Any:
    with suppress(ValueError, jsonschema.ValidationError):
        jsonschema.validate(value := json.loads(text), schema)
        return value
    return None


def _run_and_watch(command: list[Any]) -> int:
    """The greatest resident size of its processes together, sampled once a second."""
    with tempfile.TemporaryFile("w+") as log:
        process, peak = psutil.Popen(command, stdout=log, stderr=log), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(True)]))
            time.sleep(1)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command[3]} failed:\n{log.read()[-3000:]}")
    return peak


def compare(contest: Contest, rows: int | None, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """batchgen runs before and after each rival. A run's ceiling is from the rates on either side of it."""
    matrices, runs = MatrixRates(contest.config), dict[str, list[tuple[Result, float]]]()
    others = [*arguments.peers, *[INT8] * arguments.int8]
    turns = [name for other in others for name in ("batchgen", other)] or ["batchgen"]
    before = max(matrices.measure().values())
    for name in [*turns * arguments.rounds, "batchgen"]:
        if name in arguments.peers:
            pairs = (each.partition(".")[2].split("=") for each in arguments.option if each.startswith(name))
            result = contest.peer(name, arguments.peers[name], {key: json.loads(x) for key, x in pairs})
        else:
            result = contest.ours(
                *[f"model={{name: {contest.job.model.name}, quantize: int8}}"] * (name == INT8)
            )
        after = max(matrices.measure().values())
        print(f"{name}: {result}", file=sys.stderr)
        runs.setdefault(name, []).append((result, max(before, after)))
        before = after
    row_flops = layer_flops(contest.config) * fewest_tokens(contest.job, rows) / len(contest._input)
    for name, pairs in runs.items():
        figures = {
            key: None if value is None else round(statistics.median(vars(r)[key] for r, _ in pairs), 3)
            for key, value in vars(pairs[0][0]).items()
        }
        share = statistics.median(result.rows_per_second * row_flops / rate for result, rate in pairs)
        each = [round(result.rows_per_second, 2) for result, _ in pairs]
        gflops = [round(rate / 1e9) for _, rate in pairs]
        yield {"engine": name, **figures, "share_of_ceiling": round(share, 3), "runs": each, "gflops": gflops}


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON")
    parser.add_argument("--option", action="append", default=[], metavar="PEER.KEY=JSON")
    parser.add_argument("--int8", action="store_true", help="also run batchgen with `quantize: int8`")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    installed = {name: sys.executable for name, module in MODULES.items() if importlib.util.find_spec(module)}
    arguments.peers = installed | dict(each.split("=", 1) for each in arguments.peer)
    if unknown := arguments.peers.keys() - MODULES:
        parser.error(f"the peers are {' and '.join(MODULES)}, not {unknown.pop()}")
    leads = []
    for file, rows in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(file, rows, pinned_settings(file, arguments.set), Path(folder))
            lines = list(compare(contest, rows, arguments))
        for line in lines:
            print(json.dumps({"job": file.stem} | line), flush=True)
        speeds = {line["engine"]: line["rows_per_second"] for line in lines}
        leads += (
            [speeds["batchgen"] / max(speeds[name] for name in arguments.peers)] if arguments.peers else []
        )
    if leads:
        mean = math.prod(leads) ** (1 / len(leads))
        print(
            json.dumps(
                {"times_the_fastest_peer": [round(x, 2) for x in leads], "geometric_mean": round(mean, 2)}
            )
        )


if __name__ == "__main__":
    main()
