"""The Python interface. docs/python.md has examples."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from datetime import timedelta
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.dispatch import new_run
from batchgen.errors import JobError
from batchgen.io.sources.source import ArrowSource
from batchgen.job.file import load_job
from batchgen.job.locations import state_folder
from batchgen.job.spec import Job
from batchgen.model.pinning import pin, pinned_model
from batchgen.pipeline.assembly import Assembly
from batchgen.pipeline.frames import read_frame
from batchgen.pipeline.planner import schedule
from batchgen.pipeline.runner import Options
from batchgen.pipeline.workspace import check_key
from batchgen.questions.binding import advice, bind, load_formats
from batchgen.questions.field_orders import FieldOrders
from batchgen.store.answers import AnswerStore
from batchgen.store.worksheet import Worksheet
from batchgen.summary import Summary
from batchgen.text.durations import parse_duration
from batchgen.tools.forecast import Plan, make_plan

log = logging.getLogger(__name__)

JobLike = str | Path | Mapping[str, Any] | Job


def run(
    job: JobLike,
    *,
    limit: int | None = None,
    output: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
    settings: Sequence[str] = (),
    max_time: float | str | timedelta | None = None,
    fresh: bool = False,
    retry_errors: bool = False,
) -> Summary:
    """Run or resume a job, as `batchgen run` does.

    `job` is a job file's path, a dict of its keys, or a `Job`. `settings` are changes to it as `--set`
    takes them, such as "engine.threads=4". `max_time` is seconds, or text such as "90m".

    Raises `JobError` for a wrong job, `Unfinished` when it should be run again, and `BatchgenError` when the
    run fails. Too many failed rows raise nothing, since the output is written: see `Summary.exit_code`.
    """
    options = Options(_checked(limit), output is not None, _seconds(max_time), fresh, retry_errors)
    return new_run(_load(job, settings, params, output), options).execute()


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
    formats, frame = load_formats(job), read_frame(data)
    source = ArrowSource(frame.table)
    with tempfile.TemporaryDirectory(prefix="batchgen-") as temporary:
        store = AnswerStore(state_folder(job) or Path(temporary))
        with store.scratch() as scratch, Worksheet(scratch) as sheet:
            model, assembly = pinned_model(job, store), Assembly(job, formats, source.schema)
            check_key(job, assembly, source, scratch)
            orders = FieldOrders(store, lambda: source)
            asks = bind(job, model, formats, source.schema, orders)
            for note in advice(job, asks):
                log.warning("%s", note)
            store.verify()
            pin(job, store, model)
            orders.pin()
            work = new_run(job, Options())
            work.calibrate(asks, lambda: source, store)
            scheduled = schedule(job, asks, source, sheet, store)
            work.generate(scheduled, store)
            table = pa.Table.from_batches(
                list(work.assemble(scheduled, store, assembly, source)), assembly.schema
            )
        store.compact()
    return frame.with_index(table, assembly.kept, job.samples or 1)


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
