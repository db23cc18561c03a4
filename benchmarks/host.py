"""How many rows a second the GPU engine's host can feed a card that takes no time. It needs no GPU.

    python -m benchmarks.host classify.yaml extract.yaml docqa.yaml --checkout ../older
    python -m benchmarks.host classify.yaml --temperatures 0 --prefixes 0 3000

A job runs as it would on a card, up to the upload of each step and from the download of its results.
In a first run a stand-in makes up those results, so that the answers are the table's `gold_` columns.
The timed runs only replay them. Another checkout runs this same file, and the two take turns.
"""

import gc
import hashlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from typing import Any

FILLER = "Answer with care, and keep to the form that the examples show. "  # a longer system message
MARGIN = 12.0  # by which the stand-in prefers its token, so that samples seldom stray from the answer
WANTED_TILES = 66  # as on an H100


@dataclass(frozen=True)
class Case:
    job: Path
    rows: int | None
    settings: tuple[str, ...]


class StandIn:
    """Takes the place of the model and the card."""

    kernels_name, precision, state_bytes = "stand-in", "none", 0

    def __init__(self, answers: list[bytes]) -> None:
        self._answers = answers
        self._recorded: list[Any] = []

    def new_cache(self, *_: int) -> None:
        return None

    def start(self, model: Any, precision: Any, settings: Any, demand: Any) -> Any:
        """An engine starter for `Options`."""
        import torch

        from batchgen.engine.drafters import LookupDrafter
        from batchgen.engine.gpu.choosing import Choosing
        from batchgen.engine.gpu.engine import OverlappingEngine
        from batchgen.engine.kernels.triton.plan import plan_attention
        from batchgen.engine.kernels.triton.staging import batch_arrays, upload
        from batchgen.engine.loader import GPU_STEP_COST
        from batchgen.engine.pages import PagePool
        from batchgen.engine.scheduler import Limits
        from batchgen.engine.speculation import Speculator

        torch.set_num_threads(1)  # or the copy that stands in for an upload would leave threads spinning
        recorded, is_first, answers, wanted = self._recorded, not self._recorded, cycle(self._answers), {}
        replayed, cpu = iter(recorded), torch.device("cpu")

        class Recording(OverlappingEngine):
            def submit(self, request: Any) -> None:
                wanted[request] = next(answers)
                super().submit(request)

            def _take_off(self, step: Any) -> None:
                recorded.append(_results(step, wanted, model.vocabulary))
                super()._take_off(step)

        def launch(batch: Any, choices: list[Any]) -> Callable[[], Any]:
            plan, choosing, results = plan_attention(batch, WANTED_TILES), Choosing(choices), next(replayed)
            upload(batch_arrays(batch, plan) | choosing.arrays(), cpu)
            return lambda: choosing.read(results)

        settings = settings.for_gpu()
        limits = Limits(settings.max_batch_tokens, settings.max_sequences, settings.share_prefixes)
        pool = PagePool(demand.pages(settings), demand.idle_pages)
        speculator = None if settings.speculate == "off" else Speculator(LookupDrafter(), GPU_STEP_COST)
        kind = Recording if is_first else OverlappingEngine
        return kind(self, pool, limits, speculator, lambda cache: launch, GPU_STEP_COST)


def _results(step: Any, wanted: dict[Any, bytes], vocabulary: Any) -> Any:
    """What the card would send down for the step, as `Choosing.launch` lays it out."""
    import numpy as np

    wide, narrow, is_weighed = [], [], False
    for chunk in step.choosing:
        sequence = chunk.sequence
        for choice in (sequence.choice, *chunk.draft.choices):
            written = vocabulary.decode([*sequence.output, *chunk.draft.tokens][: choice.position])
            answer = wanted[sequence.request]
            rest = answer[len(written) :] if answer.startswith(written) else b'"}'
            if choice.few is None:
                liked = [*vocabulary.encode(rest)[:1], *vocabulary.encode(b'"'), *vocabulary.end_tokens]
                token = next(filter(choice.allows, liked), None)
                wide += [vocabulary.tokens_in(choice.mask)[0] if token is None else token, 1.0]
                is_weighed |= getattr(choice, "weighs_mask", False)  # which another checkout may lack
            else:
                pieces = map(vocabulary.piece, choice.few.tolist())
                narrow += [MARGIN * len(piece) * rest.startswith(piece) for piece in pieces]
    return np.array(wide + [1.0] * (len(wide) // 2 * is_weighed) + narrow, np.float32)


def measure(case: Case, stand_ins: dict[Case, StandIn]) -> dict[str, Any]:
    """One timed run, from its first prompt to its last stored answer."""
    import pyarrow.parquet as pq

    from batchgen.job.file import load_job
    from batchgen.pipeline.progress import Options
    from batchgen.pipeline.runner import run_job

    marks: dict[str, tuple[float, float]] = {}

    def watch(summary: Any) -> None:
        if summary.phase not in marks:
            marks[summary.phase] = time.perf_counter(), time.process_time()

    with tempfile.TemporaryDirectory() as folder:
        places = [f"output={folder}/out.parquet", f"state={folder}/state", "max_error_rate=1"]
        job = load_job(case.job, settings=[*case.settings, *places])
        if is_first := case not in stand_ins:
            stand_ins[case] = StandIn(_gold_answers(job))
        gc.collect()  # so that no run pays for another's garbage
        summary = run_job(job, Options(limit=case.rows, watch=watch, start_engine=stand_ins[case].start))
        answers = json.dumps(pq.read_table(summary.output).to_pylist(), default=str)
    if is_first:
        return measure(case, stand_ins)
    seconds, busy = (b - a for a, b in zip(marks["loading"], marks["publishing"], strict=True))
    return {
        "rate": summary.generated / seconds,
        "processor_rate": summary.generated / busy,
        "prompt_tokens": round(summary.prompt_tokens / summary.generated),
        "answers": hashlib.sha256(answers.encode()).hexdigest(),
    }


def _gold_answers(job: Any) -> list[bytes]:
    import pyarrow.parquet as pq

    from batchgen.questions.binding import load_formats

    names = [field.name for field in load_formats(job)[None].fields]
    table = pq.read_table(job.base / job.input.path)
    if missing := [name for name in names if f"gold_{name}" not in table.column_names]:
        sys.exit(f"The stand-in takes its answers from the input, which has no `gold_{missing[0]}`.")
    rows = table.select([f"gold_{name}" for name in names]).rename_columns(names).to_pylist()
    return [json.dumps(row, ensure_ascii=False).encode() for row in rows]


def serve(checkout: Path, pipe: Any) -> None:
    """In a process of its own, which has not yet imported batchgen."""
    sys.path.insert(0, str(checkout.resolve()))
    stand_ins: dict[Case, StandIn] = {}
    with suppress(EOFError):
        while case := pipe.recv():
            pipe.send(measure(case, stand_ins))


def case_of(job: Path, rows: int | None, settings: list[str], temperature: float, prefix: int) -> Case:
    from batchgen.job.file import load_job
    from batchgen.model.language_model import find_model
    from benchmarks.models import pinned_settings

    settings = [*pinned_settings(job, settings), f"temperature={temperature}"]
    if prefix:
        loaded = load_job(job, settings=settings)
        [tokens] = find_model(loaded.model, loaded.base).tokenizer.encode([FILLER.strip()])
        settings.append(f"system={json.dumps(FILLER * -(-prefix // len(tokens)) + (loaded.system or ''))}")
    return Case(job, rows, tuple(settings))


def paired_ratio(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], key: str) -> float:
    return round(statistics.median(a[key] / b[key] for a, b in zip(ours, theirs, strict=True)), 2)


def report(runs: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """`runs` has this checkout's, and maybe then the other's. Figures are medians, of runs or of pairs."""
    rates = {
        name: [round(statistics.median(run[key] for run in each)) for each in runs]
        for name, key in (("rows_per_second", "rate"), ("rows_per_processor_second", "processor_rate"))
    }
    found = {"prompt_tokens": runs[0][0]["prompt_tokens"], **rates}
    if len(runs) == 1:
        return found
    ratios = [paired_ratio(*runs, key) for key in ("rate", "processor_rate")]
    same = len({run["answers"] for each in runs for run in each}) == 1
    return found | {"speed": ratios[0], "processor_speed": ratios[1], "same_answers": same}


def main() -> None:
    from benchmarks.workloads import job_parser

    parser = job_parser(__doc__)
    parser.add_argument("--checkout", type=Path, help="another one, to compare with")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7])
    parser.add_argument("--prefixes", type=int, nargs="+", default=[0], help="tokens to add before each row")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()

    if arguments.checkout and not (arguments.checkout / "batchgen").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout")
    context, pipes = multiprocessing.get_context("spawn"), []
    for checkout in filter(None, [Path(__file__).parents[1], arguments.checkout]):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(checkout, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for (job, rows), temperature in product(arguments.jobs, arguments.temperatures):
        cases = [case_of(job, rows, arguments.set, temperature, prefix) for prefix in arguments.prefixes]
        runs: dict[Case, list[list[dict[str, Any]]]] = {case: [[] for _ in pipes] for case in cases}
        for repeat, case, turn in product(range(arguments.repeats), cases, range(len(pipes))):
            pipes[number := (turn + repeat) % len(pipes)].send(case)
            runs[case][number].append(pipes[number].recv())
        for case, each in runs.items():
            found = {"job": job.stem, "temperature": temperature} | report(each)
            if case != cases[0]:
                found["over_first_prefix"] = paired_ratio(each[0], runs[cases[0]][0], "rate")
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
