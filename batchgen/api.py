"""The Python interface. docs/python.md has examples."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.asking import advice, bind, load_formats
from batchgen.assembly import Assembly
from batchgen.durations import parse_duration
from batchgen.errors import JobError
from batchgen.forecast import Plan, make_plan
from batchgen.io import AnswerStore, ArrowSource, Worksheet
from batchgen.job import Job
from batchgen.jobfile import load_job
from batchgen.locations import state_folder
from batchgen.pinning import pin, pinned_model
from batchgen.planner import schedule
from batchgen.runner import Options, Run
from batchgen.summary import Summary
from batchgen.workspace import check_key

log = logging.getLogger(__name__)

JobLike = str | Path | Mapping[str, Any] | Job


def run(
    job: JobLike,
    *,
    limit: int | None = None,
    output: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
    max_time: float | str | None = None,
    fresh: bool = False,
    retry_errors: bool = False,
) -> Summary:
    """Run or resume a job, as `batchgen run` does.

    `job` is a job file's path, a dict of its keys, or a `Job`. `max_time` is seconds, or text such as "90m".
    Raises `JobError` for a wrong job, `Unfinished` when it should be run again, and `BatchgenError` when the
    run fails. Too many failed rows raise nothing, since the output is written: see `Summary.exit_code`.
    """
    seconds = parse_duration(max_time) if isinstance(max_time, str) else max_time
    options = Options(_checked(limit), output is not None, seconds, fresh, retry_errors)
    return Run(load_job(job, params=params, output=output), options).execute()


def plan(
    job: JobLike,
    *,
    limit: int | None = None,
    output: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
) -> Plan:
    """Check a job and count its work, as `batchgen plan` does. Loads no weights."""
    return make_plan(load_job(job, params=params, output=output), limit=_checked(limit))


def generate(data: object, /, **keys: Any) -> pa.Table:
    """Answer every row of a table in memory, and return the output as a `pyarrow.Table`.

    `data` is anything with an Arrow stream: a pyarrow table, a pandas or Polars frame, or a DuckDB
    relation. The keywords are the job file's keys, without `input` and `output`. `schema` may be a Pydantic
    model, a dataclass or an Outlines type. Answers outlive the call only when `state` names a folder.
    """
    for key in ("input", "output"):
        if keys.get(key) is not None:
            raise JobError(
                f"`generate` takes a table and returns one, so it has no `{key}`. Use `batchgen.run`."
            )
    job = load_job({key: value for key, value in keys.items() if value is not None})
    source, formats = ArrowSource(_as_table(data)), load_formats(job)
    with tempfile.TemporaryDirectory(prefix="batchgen-") as temporary:
        store = AnswerStore(state_folder(job) or Path(temporary))
        with store.scratch() as scratch, Worksheet(scratch) as sheet:
            model, assembly = pinned_model(job, store), Assembly(job, formats, source.schema)
            check_key(job, assembly, source, scratch)
            asks = bind(job, model, formats, source.schema)
            for note in advice(job, asks):
                log.warning("%s", note)
            store.verify()
            pin(job, store, model)
            work, scheduled = Run(job), schedule(job, asks, source, sheet, store)
            work.generate(scheduled, store)
            table = pa.Table.from_batches(
                list(work.assemble(scheduled, store, assembly, source)), assembly.schema
            )
        store.compact()
    return table


def _as_table(data: object) -> pa.Table:
    try:
        return pa.table(data)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise JobError(
            f"cannot read this {type(data).__name__} as a table: {error}. "
            "Pass a pyarrow table, a pandas or Polars frame, a DuckDB relation, or a dict of lists."
        ) from error


def _checked(limit: int | None) -> int | None:
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise JobError(f"`limit` should be a number of rows, not {limit!r}.")
    return limit
