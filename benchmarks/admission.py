"""What admitting rows by their likely need saves in a small cache, against admitting all that fit for now.

    python -m benchmarks.admission
    python -m benchmarks.admission extract.yaml:300 --set thinking=256 --set engine.kv_cache=100MB

With no job, the scheduler runs alone on answers of made-up lengths, in a cache of 28,000 tokens. A job runs
on its own model. `again` is the tokens that were computed again, over those that would have done.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchgen.answering.engines import PROCESS_ENGINES
from batchgen.engine.core import Engine
from batchgen.engine.pages import PAGE_SIZE, PagePool, pages_for
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.scheduler import Limits, Scheduler, Step
from batchgen.engine.sequence import Sequence
from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from benchmarks.measure import in_folder
from benchmarks.models import pinned_settings
from benchmarks.workloads import job_and_rows

CACHE_TOKENS, SHARED_TOKENS = 28_000, 300

# An answer's `max_tokens`, and its length from a random source and how far through the table its row is.
SHAPES: dict[str, tuple[int, Callable[[random.Random, float], float]]] = {
    "all at the budget": (320, lambda rng, at: 320),
    "even": (512, lambda rng, at: rng.uniform(64, 512)),
    "long tail": (4096, lambda rng, at: rng.lognormvariate(5.3, 0.8)),
    "two kinds": (1024, lambda rng, at: rng.gauss(800, 80) if rng.random() < 0.3 else rng.gauss(60, 15)),
    "growing": (1024, lambda rng, at: rng.uniform(0.5, 1.5) * (100 + 400 * at)),
    "shrinking": (1024, lambda rng, at: rng.uniform(0.5, 1.5) * (500 - 400 * at)),
    "thousands": (4096, lambda rng, at: rng.uniform(1000, 3000)),
    "far below the budget": (4096, lambda rng, at: rng.uniform(20, 120)),
}


class Counting(Scheduler):
    """The engine's own rule."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        super().__init__(pool, limits)
        self.steps = self.rows = self.computed = self.again = 0
        self._reached: dict[Sequence, int] = {}

    def complete(self, step: Step) -> None:
        self.steps, self.rows = self.steps + 1, self.rows + len(step.chunks)
        self.computed += step.num_tokens
        for chunk in step.chunks:
            if reached := self._reached.get(chunk.sequence):
                self.again += max(0, min(chunk.stop, reached) - chunk.start)
        super().complete(step)

    def preempt(self) -> None:
        sequence = self.running[-1]
        self._reached[sequence] = max(self._reached.get(sequence, 0), sequence.num_computed)
        super().preempt()

    def figures(self, rows: int) -> dict[str, float]:
        return {
            "preemptions": self.num_preemptions,
            "tokens_per_row": round(self.computed / rows, 1),
            "again": round(self.again / (self.computed - self.again), 3),
            "steps": self.steps,
            "rows_per_step": round(self.rows / self.steps, 1),
        }


class WhatFitsNow(Counting):
    def _need_to_come(self, *_: Any) -> int:
        return 0


RULES = {"likely need": Counting, "what fits now": WhatFitsNow}


def made_up(kind: type[Counting], shape: str, rows: int) -> dict[str, float]:
    rng, (budget, length_of), guide = random.Random(0), SHAPES[shape], AnyToken(2)
    scheduler = kind(PagePool(CACHE_TOKENS // PAGE_SIZE, 2 * pages_for(budget)), Limits(512, 192))
    ends = {}
    for row in range(rows):
        prompt = [0] * SHARED_TOKENS + [row + 1] * rng.randint(20, 80)
        scheduler.waiting.append(sequence := Sequence(Request(prompt, guide, budget)))
        ends[sequence] = len(prompt) + min(budget, length_of(rng, row / rows))
    while scheduler.waiting or scheduler.running:
        scheduler.complete(step := scheduler.schedule())
        for chunk in step.choosing:
            chunk.sequence.tokens.append(1)
            chunk.sequence.finished = chunk.stop + 1 >= ends[chunk.sequence]
        scheduler.retire_finished()
    return scheduler.figures(rows)


def on_a_model(kind: type[Counting], file: Path, rows: int | None, settings: list[str]) -> dict[str, float]:
    schedulers = []

    def start(*arguments: Any) -> Engine:
        engine = PROCESS_ENGINES(*arguments)
        engine.keep_cache()
        engine.scheduler = kind(engine.scheduler.pool, engine.scheduler.limits)
        schedulers.append(engine.scheduler)
        return engine

    with tempfile.TemporaryDirectory() as folder:
        job = load_job(file, settings=in_folder(pinned_settings(file, settings), Path(folder)))
        summary = run_job(job, Options(limit=rows, start_engine=start))
    rate = round(summary.rows / summary.run_seconds, 2)
    return schedulers[-1].figures(summary.generated) | {"rows_per_second": rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", type=job_and_rows, metavar="JOB[:ROWS]")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rows", type=int, default=1500, help="of made-up answers")
    arguments = parser.parse_args()
    for case in arguments.jobs or SHAPES:
        for rule, kind in RULES.items():
            if isinstance(case, str):
                name, figures = case, made_up(kind, case, arguments.rows)
            else:
                name, figures = case[0].stem, on_a_model(kind, *case, arguments.set)
            print(json.dumps({"answers": name, "rule": rule} | figures), flush=True)


if __name__ == "__main__":
    main()
