"""What a cascade saves, and whether it keeps its promise. docs/cascades.md has the figures.

python -m benchmarks.cascade replay route.yaml out/route.parquet --seconds 0.105
python -m benchmarks.cascade labels classify.yaml classify_labels.parquet
python -m benchmarks.cascade promise
python -m benchmarks.cascade scale --seconds 0.105
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen.answering.answerer import Prompt
from batchgen.cascade.certificates import FIRST_SHARE, allowed_wrong
from batchgen.cascade.targets import find_targets
from batchgen.job.file import load_job
from batchgen.job.sections import CascadeSpec
from batchgen.job.spec import Job
from batchgen.learning.embedder import Embedder
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.questions.binding import load_formats
from benchmarks import measure
from benchmarks.models import REVISIONS, pinned, pinned_settings
from benchmarks.teachers import KINDS, RARE, TOPICS, Replay, messages

AGREEMENT = 0.95
_TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # only its tokenizer is loaded
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_SETTINGS = [f"embedder={_EMBEDDER}@{REVISIONS[_EMBEDDER]}"]
_TAUGHT = 400  # rows, in the study of the promise

Figures = dict[str, Any]


def replay(path: Path, recorded: Path, seconds: float, seeds: int) -> Iterator[Figures]:
    """`recorded` is the job's output without a cascade, for all its rows or the first."""
    theirs = pq.read_table(recorded)
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            settings = [*_SETTINGS, f"cascade.agreement={AGREEMENT}", f"seed={seed}"]
            job = load_job(path, settings=measure.in_folder(pinned_settings(path, settings), Path(folder)))
            with inspect_workspace(job) as work:
                [prompter] = work.prompters
            form, answers = prompter.question.format, {}
            for row in theirs.to_pylist():
                values = {field.name: row[field.name] for field in form.fields}
                text = form.render_example(values if form.is_record else values["result"])
                answers[prompter.wording.render(row)] = text
            yield _timed(job, lambda p, known=answers: known[p.text], theirs.select(list(values)), seconds)


def labels(path: Path, table: Path) -> Iterator[Figures]:
    settings = [*_SETTINGS, "cascade.teacher=labels", f"labels={table.absolute()}"]
    with tempfile.TemporaryDirectory() as folder:
        run = measure.run_job(path, None, settings, Path(folder))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    answered = run.table.filter(pc.field("_source") == "student")
    yield {
        "accuracy": measure.accuracy(answered),
        "by_student": answered.num_rows,
        "processor_seconds": round(used.ru_utime + used.ru_stime),
        "peak_mb": run.peak_bytes >> 20,
        "cascade": run.summary["cascade"],
    }


def promise(rows: int, seeds: int, whole_runs: int) -> Iterator[Figures]:
    """For each kind of table, many tests of one student, and some whole runs."""
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as name:
            truth, folder = dict(messages(kind, rows)), Path(name)
            pq.write_table(pa.table({"text": list(truth)}), folder / "in.parquet")
            agreements, runs = _tests(_job(folder), truth, seeds), []
            for seed in range(whole_runs):
                expected = pa.table({"result": list(truth.values())})
                runs.append(_timed(_job(folder, seed), lambda p, known=truth: known[p.text], expected, 1))
        yield {
            "table": kind,
            "broken": sum(each < AGREEMENT for each in agreements),
            "mean_agreement": round(float(np.mean(agreements)), 4),
            "whole_runs_broken": sum(each["agreement"] < AGREEMENT for each in runs),
            "whole_runs_model_share": round(float(np.mean([each["model_share"] for each in runs])), 3),
        }


def scale(rows: int, seconds: float) -> Iterator[Figures]:
    with tempfile.TemporaryDirectory() as folder:
        texts, topics = zip(*messages("easy", rows), strict=True)
        pq.write_table(pa.table({"text": texts, "topic": topics}), Path(folder) / "in.parquet")
        del texts, topics
        command = [sys.executable, "-m", "benchmarks.cascade", "scale", f"--seconds={seconds}", folder]
        figures, peak = measure.run_with_peak(command)
    yield json.loads(figures) | {"peak_mb": peak >> 20}


def _scale_run(folder: Path, seconds: float) -> Iterator[Figures]:
    expected = pq.read_table(folder / "in.parquet", columns=["topic"]).rename_columns(["result"])

    def reply(prompt: Prompt) -> str:
        return str(expected["result"][int(prompt.text.rpartition("-")[2])])

    yield _timed(_job(folder), reply, expected, seconds)


def _job(folder: Path, seed: int = 0) -> Job:
    keys = {"model": pinned(_TEACHER), "prompt": "{{ text }}", "choices": [*TOPICS, RARE], "seed": seed}
    places = {"input": str(folder / "in.parquet"), "output": str(folder / "out.parquet")}
    return load_job(keys | places | {"cascade": {"agreement": AGREEMENT}}, settings=_SETTINGS)


def _timed(job: Job, reply: Callable[[Prompt], str], expected: pa.Table, seconds: float) -> Figures:
    """Each of the model's answers is charged `seconds`, and the run's own processor time is added."""
    started = time.process_time()
    with Replay(reply).answering():
        summary = run_job(job, Options(limit=expected.num_rows))
    own, cascade = time.process_time() - started, summary.cascade or {}
    ours = pq.read_table(summary.output, columns=expected.column_names)
    same = [ours[name].to_numpy() == expected[name].to_numpy() for name in expected.column_names]
    return {
        "rows": summary.rows,
        "generated": summary.generated,
        "model_share": round(summary.generated / summary.rows, 4),
        "agreement": round(float(np.all(same, axis=0).mean()), 4),
        "own_seconds": round(own, 1),
        "times_as_fast": round(summary.rows * seconds / (summary.generated * seconds + own), 2),
        **{name: cascade[name] for name in ("trained_prompts", "tested", "features", "reason")},
    }


def _tests(job: Job, truth: Mapping[str, str], seeds: int) -> list[float]:
    """The whole table's agreement after each of `seeds` tests of one student's recorded answers."""
    from batchgen.cascade.features import Texts
    from batchgen.cascade.promise import Promise, forecast
    from batchgen.cascade.teaching import doubts
    from batchgen.cascade.training import TrainingRow, train

    [target], embedder = filter(None, find_targets(job, load_formats(job))), Embedder(job, None)
    shuffled = np.random.default_rng(0).permutation(list(truth)).tolist()
    examples, rest = [TrainingRow(t, {"result": truth[t]}) for t in shuffled[:_TAUGHT]], shuffled[_TAUGHT:]
    student = train(target, examples, ("", ""), embedder, lambda: None, embedded=False).student
    guesses = student.guess(Texts(rest, embedder), target)
    order = np.argsort(doubt := doubts(student, guesses), kind="stable")
    wrong = np.array([guesses.answers[each] != truth[rest[each]] for each in order])
    spec, end = CascadeSpec(agreement=AGREEMENT), int(np.isfinite(doubt).sum())
    promised = Promise(len(rest), allowed_wrong(spec, len(truth)), FIRST_SHARE * spec.risk)
    size = forecast(promised, doubt[order], np.ones(len(rest), np.int64), len(rest)).size
    positions, agreements = np.where(wrong, np.arange(len(rest)), end).clip(max=end), []
    for seed in range(seeds):
        sample = promised.sample(size, np.random.default_rng(seed))
        cutoff, _ = promised.cutoff(positions[sample], end)
        agreements.append(1 - int((np.delete(positions, sample) < cutoff).sum()) / len(truth))
    return agreements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["replay", "labels", "promise", "scale"])
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=0.105, help="the teacher's processor time a row")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--whole-runs", type=int, default=4)
    given = parser.parse_intermixed_args()
    studies = {
        "replay": lambda: replay(*given.paths, given.seconds, given.seeds or 3),
        "labels": lambda: labels(*given.paths),
        "promise": lambda: promise(given.rows or 2000, given.seeds or 500, given.whole_runs),
        "scale": lambda: (
            _scale_run(*given.paths, given.seconds)
            if given.paths
            else scale(given.rows or 10**6, given.seconds)
        ),
    }
    for figures in studies[given.study]():
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
