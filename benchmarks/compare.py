"""Runs job files through batchgen and through other engines, on the same rows and in turn.

    python -m benchmarks.compare extract.yaml:512 --peer openvino=VENV --peer llamacpp=SOURCE

vllm and openvino come with their virtual environments, and llamacpp with its source tree, built in `build`.
A peer gets the very prompts that batchgen's model does, in the table's order, with greedy decoding, the
schema and its prefix cache. In `--peer` and `--option`, a name such as `openvino8` is for one width alone.
"""

import argparse
import json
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
import torch

from batchgen.engine.resources import core_limit
from batchgen.job.file import load_job
from batchgen.job.locations import user_cache
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.tools.preview import preview
from benchmarks.ceiling import MatrixRates, layer_flops
from benchmarks.fewest import fewest_tokens
from benchmarks.measure import accuracy, in_folder, run_job, valid_share
from benchmarks.models import pinned_settings
from benchmarks.peer import PEERS
from benchmarks.workloads import job_parser

OURS = "batchgen"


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
        self._converted, self._startups = question.model.identity.replace("/", "--"), dict[int, float]()
        self._task = {
            "model": str(checkpoint.folder),  # by its name, a peer would load the newest revision
            "prompts": [each.prompt for each in asked],
            "schema": question.format.json_schema if self.job.forms else None,
            "max_tokens": question.compiled.constraint.max_tokens,
            "threads": min(torch.get_num_threads(), core_limit() or sys.maxsize),
            "longest": longest + 1,
            "context": min(self.config.context_length, max(2048, longest)),
        }

    def ours(self, bits: int) -> Result:
        every = [*self._settings, f"model.quantize={'int8' if bits == 8 else 'null'}"]
        if bits not in self._startups:
            began = time.perf_counter()
            run_job(
                self._file, 1, every if self.job.forms else [*every, "max_tokens=1"], self._folder / "one"
            )
            self._startups[bits] = time.perf_counter() - began
        startup = self._startups[bits]
        done = run_job(self._file, self._rows, every, self._folder)
        texts = None if self.job.forms else done.table["result"].to_pylist()
        scores = valid_share(self._file, done.table), accuracy(done.table)
        return Result(done.rows_per_second, *scores, startup, done.peak_bytes / 1e9, _mean_length(texts))

    def peer(self, name: str, bits: int, home: str, options: dict[str, Any]) -> Result:
        task, result = self._folder / "task.json", self._folder / "result.json"
        converted = str(user_cache() / "peers" / f"{name}{bits}" / self._converted)
        own = {"options": options, "bits": bits, "home": home, "converted": converted}
        task.write_text(json.dumps(self._task | own))
        python = sys.executable if name == "llamacpp" else f"{home}/bin/python"
        command = [python, "-P", str(Path(__file__).with_name("peer.py")), name, task]
        _run_and_watch(command)
        peak = _run_and_watch([*command, result])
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


def _options(given: list[str], name: str, bits: int) -> dict[str, Any]:
    parts = (each.replace("=", ".", 1).split(".", 2) for each in given)
    return {key: json.loads(value) for whose, key, value in parts if whose in (name, f"{name}{bits}")}


def compare(contest: Contest, rows: int | None, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """batchgen runs before and after its rivals. A run's ceiling is from the rates on either side of it."""
    matrices, runs = MatrixRates(contest.config), dict[tuple[str, int], list[tuple[Result, float]]]()
    ours = [(OURS, bits) for bits in arguments.bits]
    turns = [*ours, *arguments.peers]
    before = max(matrices.measure().values())
    for name, bits in [*turns * arguments.rounds, *ours]:
        if name == OURS:
            result = contest.ours(bits)
        else:
            result = contest.peer(
                name, bits, arguments.peers[name, bits], _options(arguments.option, name, bits)
            )
        after = max(matrices.measure().values())
        print(f"{name}, {bits} bits: {result}", file=sys.stderr)
        runs.setdefault((name, bits), []).append((result, max(before, after)))
        before = after
    row_flops = layer_flops(contest.config) * fewest_tokens(contest.job, rows) / len(contest._input)
    for (name, bits), pairs in runs.items():
        figures = {
            key: None if value is None else round(statistics.median(vars(r)[key] for r, _ in pairs), 3)
            for key, value in vars(pairs[0][0]).items()
        }
        share = statistics.median(result.rows_per_second * row_flops / rate for result, rate in pairs)
        each = [round(result.rows_per_second, 2) for result, _ in pairs]
        gflops = [round(rate / 1e9) for _, rate in pairs]
        yield {
            "engine": name,
            "bits": bits,
            **figures,
            "share_of_ceiling": round(share, 3),
            "runs": each,
            "gflops": gflops,
        }


def ratios(lines: list[dict[str, Any]]) -> dict[str, float]:
    """Of one job's speeds."""
    ours = {line["bits"]: line["rows_per_second"] for line in lines if line["engine"] == OURS}
    found = {"8 bits over 16": ours[8] / ours[16]} if len(ours) == 2 else {}
    for bits, speed in ours.items():
        if rivals := [x["rows_per_second"] for x in lines if x["engine"] != OURS and x["bits"] == bits]:
            found[f"over the fastest peer at {bits} bits"] = speed / max(rivals)
    return found


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=FOLDER")
    parser.add_argument("--option", action="append", default=[], metavar="PEER.KEY=JSON")
    parser.add_argument("--bits", type=int, nargs="+", choices=[16, 8], default=[16, 8])
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    arguments.peers = {}
    for given, home in (each.split("=", 1) for each in arguments.peer):
        if (name := given.rstrip("168")) not in PEERS:
            parser.error(f"the peers are {', '.join(PEERS)}, not {given}")
        arguments.peers |= {(name, bits): home for bits in arguments.bits if given in (name, f"{name}{bits}")}
    leads = []
    for file, rows in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(file, rows, pinned_settings(file, arguments.set), Path(folder))
            lines = list(compare(contest, rows, arguments))
        for line in lines:
            print(json.dumps({"job": file.stem} | line), flush=True)
        leads.append(ratios(lines))
    for name in leads[0]:
        each = [lead[name] for lead in leads]
        mean = statistics.geometric_mean(each)
        print(json.dumps({name: [round(x, 2) for x in each], "geometric_mean": round(mean, 2)}))


if __name__ == "__main__":
    main()
