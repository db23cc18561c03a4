"""What each technique is worth: a job's speed with one of them changed, over its speed as it is.

    python -m benchmarks.ablation extract.yaml:256 docqa.yaml --only speculation --rounds 5

Each changed run lies between two unchanged ones. `--only avx2` and the like force an instruction set.
"""

import json
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from batchgen.answering.answerer import Prompt
from batchgen.answering.engines import PROCESS_ENGINES
from batchgen.engine.core import Engine
from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.scheduler import Scheduler, Step
from batchgen.engine.sequence import Sequence
from batchgen.job.file import load_job
from batchgen.pipeline.planner import Planner, Schedule
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from benchmarks.measure import in_folder
from benchmarks.models import pinned_settings
from benchmarks.workloads import job_parser


@contextmanager
def unsorted() -> Iterator[None]:
    """Prompts come in no order, to a prefix cache that drops the least recently used, as in SQL."""
    pending, plan = Schedule.pending, Planner.schedule

    def shuffled(schedule: Schedule) -> list[Prompt]:
        prompts = list(pending(schedule))
        return random.Random(0).sample(prompts, len(prompts))

    def unplanned(*arguments: Any) -> Schedule:
        schedule = plan(*arguments)
        return replace(schedule, demand=replace(schedule.demand, planned=False))

    with patch.object(Schedule, "pending", shuffled), patch.object(Planner, "schedule", unplanned):
        yield


class StaticBatches(Scheduler):
    """Once a batch is full, nothing joins it until all of it has finished."""

    closed = False

    def _admit(self, step: Step) -> Sequence | None:
        self.closed = bool(self.running) and (self.closed or self._admitted == self.limits.max_sequences)
        self._admitted = self._admitted if self.running else 0
        sequence = None if self.closed else super()._admit(step)
        self._admitted += sequence is not None
        return sequence


class NoJumps(Scheduler):
    """A forced token takes a step of its own, though still no logits."""

    def _extend(self, sequence: Sequence, stop: int, step: Step) -> int:
        most = max(len(sequence.request.prompt), sequence.num_computed + 1)
        return super()._extend(sequence, min(stop, most), step)


def scheduled_by(kind: type[Scheduler]) -> Callable[..., Engine]:
    def start(*arguments: Any) -> Engine:
        engine = PROCESS_ENGINES(*arguments)
        engine.scheduler = kind(engine.scheduler.pool, engine.scheduler.limits)
        return engine

    return start


CHANGES: dict[str, dict[str, Any]] = {
    "sorting": {"within": unsorted},
    "prefix sharing": {"changed": ["engine.share_prefixes=false"]},
    "continuous batching": {"start": scheduled_by(StaticBatches)},
    "jump-forward": {"start": scheduled_by(NoJumps)},
    "native kernels": {"changed": ["engine.kernels=reference", "model.dtype={precision}"]},
    "speculation": {"changed": ["engine.speculate=off"]},
    "int8": {"changed": ["model.quantize=int8"]},
}
BUILDS = {name: {"changed": [f"engine.kernels={name}"]} for name in usable_builds()}
BUILDS |= {f"{name} int8": {"changed": [*x["changed"], "model.quantize=int8"]} for name, x in BUILDS.items()}


def run(
    file: Path,
    rows: int | None,
    changed: list[str],
    within: Callable[[], AbstractContextManager[None]] = nullcontext,
    start: Callable[..., Any] = PROCESS_ENGINES,
) -> Any:
    with tempfile.TemporaryDirectory() as folder, within():
        job = load_job(file, settings=in_folder(pinned_settings(file, changed), Path(folder)))
        return run_job(job, Options(limit=rows, start_engine=start))


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--only", action="append", choices=[*CHANGES, *BUILDS])
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    for file, rows in arguments.jobs:
        run(file, 2, arguments.set)  # so that no measured run pays for imports
        usual = run(file, rows, arguments.set)
        for name in arguments.only or CHANGES:
            change, ratios = dict((CHANGES | BUILDS)[name]), []
            dtype = usual.precision.replace("int16", "float32")  # only the native kernels have int16
            changed = [each.format(precision=dtype) for each in change.pop("changed", [])]
            for _ in range(arguments.rounds):
                before, other = usual, run(file, rows, [*arguments.set, *changed], **change)
                usual = run(file, rows, arguments.set)
                ratios.append((before.run_seconds + usual.run_seconds) / 2 / other.run_seconds)
            figures = {"speed": round(statistics.median(ratios), 3), "rounds": [round(x, 3) for x in ratios]}
            figures["computed_tokens"] = round(other.computed_tokens / usual.computed_tokens, 3)
            print(json.dumps({"job": file.stem, "changed": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
