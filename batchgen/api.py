"""The Python interface. docs/python.md has examples."""

import tempfile
from collections.abc import Mapping, Sequence
from datetime import timedelta
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.integrations.sql import register, register_llm
from batchgen.job.file import load_job
from batchgen.job.locations import state_folder
from batchgen.job.spec import Job
from batchgen.pipeline.progress import Options, Progress
from batchgen.pipeline.runner import run_job, run_rows
from batchgen.pipeline.state import State
from batchgen.pipeline.tables import MemoryTables
from batchgen.pipeline.workspace import Workspace
from batchgen.prompts.frames import read_frame
from batchgen.store.answers import AnswerStore
from batchgen.summary import Summary
from batchgen.text.durations import parse_duration
from batchgen.tools.forecast import Plan, make_plan
from batchgen.tools.tuning import Tuning, TuningOptions, tune_job

__all__ = ["Job", "Plan", "Summary", "Tuning", "generate", "plan", "register", "register_llm", "run", "tune"]

JobLike = str | Path | Mapping[str, Any] | Job


def run(
    job: JobLike,
    *,
    limit: int | None = None,
    output: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
    settings: Sequence[str] = (),
    max_time: float | str | timedelta | None = None,
    max_cost: float | None = None,
    fresh: bool = False,
    retry_errors: bool = False,
) -> Summary:
    """Run or resume a job, as `batchgen run` does.

    `job` is a job file's path, a dict of its keys, or a `Job`. `settings` are changes to it as `--set`
    takes them, such as "engine.threads=4". `max_time` is seconds, or text such as "90m". `max_cost` is in
    the unit of `model.price`.

    Raises `JobError` for a wrong job, `Unfinished` when it should be run again, and `BatchgenError` when the
    run fails. Too many failed rows raise nothing, since the output is written: see `Summary.exit_code`.
    """
    options = Options(_checked(limit), output is not None, _seconds(max_time), fresh, retry_errors)
    loaded = _load(job, settings, params, output)
    if max_cost is not None:
        loaded = load_job(loaded, settings=[f"model.max_cost={max_cost}"])
    return run_job(loaded, options)


def plan(
    job: JobLike,
    *,
    limit: int | None = None,
    output: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
    settings: Sequence[str] = (),
    estimate: bool = False,
) -> Plan:
    """Check a job and count its work, as `batchgen plan` does. Loads weights only to `estimate`."""
    return make_plan(_load(job, settings, params, output), limit=_checked(limit), estimate=estimate)


def tune(
    job: JobLike,
    adapter: str | Path,
    *,
    examples: bool = True,
    limit: int | None = None,
    held_out: float | None = None,
    epochs: int | None = None,
    rank: int | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    params: Mapping[str, Any] | None = None,
    settings: Sequence[str] = (),
    max_time: float | str | timedelta | None = None,
) -> Tuning:
    """Train a LoRA adapter on a job's labels into the folder `adapter`, as `batchgen tune` does.

    With `examples=False` it is trained for the job without its `examples` and `labels.nearest`. `limit`
    counts labelled rows. Raises as `run` does. An adapter that did not help raises nothing: see
    `Tuning.helped`.
    """
    training = {"epochs": epochs, "rank": rank, "learning_rate": learning_rate, "seed": seed}
    options = TuningOptions.parse(examples=examples, limit=limit, held_out=held_out, **training)
    return tune_job(_load(job, settings, params, None), adapter, options, max_time=_seconds(max_time))


def generate(data: object, /, **keys: Any) -> pa.Table:
    """Answer every row of a table in memory, and return the output as a `pyarrow.Table`.

    `data` is anything with an Arrow stream: a pyarrow table, a pandas or Polars frame, or a DuckDB
    relation. A dict of lists and a list of dicts work too.

    The keywords are the job file's keys, without `input` and `output`. `schema` may be a Pydantic
    model, a dataclass or an Outlines type. Answers outlive the call only when `state` names a folder.
    """
    for key in ("input", "output"):
        if keys.get(key) is not None:
            raise JobError(
                f"`generate` takes a table and returns one, so it has no `{key}`. Use `batchgen.run`."
            )
    job = load_job({key: value for key, value in keys.items() if value is not None})
    frame = read_frame(data)
    tables = MemoryTables(job, frame.table)
    with tempfile.TemporaryDirectory(prefix="batchgen-") as temporary:
        store = AnswerStore(state_folder(job) or Path(temporary))
        with store.scratch() as scratch, Progress(Options()).running() as progress:
            run_rows(Workspace(job, State(job, store, scratch), tables), tables.sink, progress)
    return frame.with_index(tables.sink.table, tables.assembly.kept, job.samples or 1)


def _load(
    job: JobLike, settings: Sequence[str], params: Mapping[str, Any] | None, output: str | Path | None
) -> Job:
    if not isinstance(job, str | PathLike | Mapping | Job):
        raise JobError(
            f"The job should be a file's path, a dict or a `Job`, not a {type(job).__name__}. "
            "For a table in memory, use `batchgen.generate`."
        )
    changes = [settings] if isinstance(settings, str) else settings
    return load_job(job, settings=changes, params=params, output=output)


def _checked(limit: object) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Integral) or int(limit) < 0:
        raise JobError(f"`limit` should be a number of rows, not {limit!r}.")
    return int(limit)


def _seconds(max_time: object) -> float | None:
    if max_time is None:
        return None
    seconds = max_time.total_seconds() if isinstance(max_time, timedelta) else max_time
    return float(seconds) if isinstance(seconds, Real) else parse_duration(str(max_time))
