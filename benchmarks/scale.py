"""Time and memory of everything around the engine, on a table of any size.

    python -m benchmarks.scale 100000 1000000 10000000

Every row is distinct: about 60 characters under a system message of about 700 tokens, answered with one of
77 labels. A scripted engine stands in for the model. It still walks each answer through the grammar, and
its time is reported apart.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen.engine.request import Completion, Request, Totals
from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from batchgen.summary import Summary
from benchmarks.measure import run_with_peak
from benchmarks.models import SMOL, pinned

WORDS = "parcel late refund address broken change order invoice wrong size missing return label box".split()  # noqa: SIM905
LABELS = [f"{first}_{second}_request" for first in WORDS[:7] for second in WORDS[3:]]


class ScriptedEngine:
    kernels, precision, stands_idle = "scripted", "none", False

    def __init__(self) -> None:
        self.totals = Totals()
        self.seconds = 0.0
        self._requests: list[Request] = []
        self._random = random.Random(0)

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def hungry(self) -> bool:
        return len(self._requests) < 192

    def submit(self, request: Request) -> None:
        self._requests.append(request)

    def cancel(self) -> None:
        self._requests = []

    def step(self) -> list[Completion]:
        start = time.perf_counter()
        done, self._requests = [self._answer(request) for request in self._requests], []
        self.seconds += time.perf_counter() - start
        return done

    def _answer(self, request: Request) -> Completion:
        guide, tokens = request.guide, list(request.guide.forced())
        while not guide.done:
            mask = guide.allowed()
            words = mask.nonzero()[0]
            word = int(words[-1 - self._random.randrange(min(3, len(words)))])  # late tokens are long ones
            tokens.append(word * 32 + int(mask[word]).bit_length() - 1)
            if (other := guide.accept(tokens[-1])) is not None:
                tokens[-1] = other
            tokens += guide.forced()
        return Completion(request, tokens, 0)


def write_table(path: Path, rows: int) -> None:
    generator, words = np.random.default_rng(0), pa.array(WORDS)
    with pq.ParquetWriter(path, pa.schema([("id", pa.int64()), ("text", pa.string())])) as writer:
        for start in range(0, rows, 100_000):
            ids = pa.array(np.arange(start, min(rows, start + 100_000)))
            parts = [words.take(generator.integers(len(WORDS), size=len(ids))) for _ in range(8)]
            text = pc.binary_join_element_wise(*parts, ids.cast(pa.string()), " ")
            writer.write_table(pa.table({"id": ids, "text": text}))


def job_in(folder: Path) -> dict[str, object]:
    schema = {"type": "object", "properties": {"intent": {"enum": LABELS}}, "required": ["intent"]}
    return {
        "model": pinned(SMOL),
        "input": str(folder / "in.parquet"),
        "key": "id",
        "system": "Label each customer message with one of these intents:\n"
        + ", ".join(LABELS)
        + "\n"
        + "Answer in JSON. " * 30,
        "prompt": "{{ text }}",
        "schema": schema,
        "output": str(folder / "out.parquet"),
    }


def run_here(folder: Path) -> dict[str, object]:
    engine, began, job = ScriptedEngine(), {}, job_in(folder)

    def watch(summary: Summary) -> None:
        began.setdefault(summary.phase, summary.elapsed)

    summary = run_job(load_job(job), Options(watch=watch, start_engine=lambda *_: engine))
    assert summary.ok == summary.generated == summary.rows == pq.read_metadata(summary.output).num_rows
    return {
        "rows": summary.rows,
        "prompt_tokens_per_row": round(summary.prompt_tokens / summary.rows),
        "seconds": round(summary.run_seconds, 1),
        "plan_seconds": round(began["generating"] - began["planning"], 1),
        "feed_and_store_seconds": round(began["publishing"] - began["generating"] - engine.seconds, 1),
        "publish_seconds": round(began["done"] - began["publishing"], 1),
        "scripted_engine_seconds": round(engine.seconds, 1),
        "rows_per_second_outside_engine": round(summary.rows / (summary.run_seconds - engine.seconds)),
        "state_mb": round(sum(file.stat().st_size for file in folder.glob(".batchgen/**/*.parquet")) / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--in-folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_folder:
        print(json.dumps(run_here(arguments.in_folder)))
        return
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder, "in.parquet"), rows)
            result, peak = run_with_peak([sys.executable, "-m", "benchmarks.scale", "--in-folder", folder])
        print(json.dumps(json.loads(result) | {"peak_gb": round(peak / 1e9, 2)}), flush=True)


if __name__ == "__main__":
    main()
