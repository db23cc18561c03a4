"""Where a job reads, writes and keeps its state, once its parameters are filled in."""

import hashlib
import os
import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from batchgen.errors import JobError
from batchgen.io.specs import InputSpec, OutputSpec
from batchgen.job.spec import Job
from batchgen.prompts.template import render_params

Spec = TypeVar("Spec", InputSpec, OutputSpec)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchgen"


@dataclass(frozen=True)
class Locations:
    input: InputSpec
    output: OutputSpec
    state: Path

    @classmethod
    def of(cls, job: Job) -> "Locations":
        if job.input is None:
            raise job.error(("input",), "is missing. Name a file, a glob or a DuckDB table.")
        if job.output is None:
            raise job.error(
                ("output",), "is missing. Name a file such as out/answers.parquet, or pass --output."
            )
        if job.input.query and "{{ params" in job.input.query.replace("{{params", "{{ params"):
            raise job.error(
                ("input", "query"), "write a parameter as $NAME, so that it is bound and not pasted."
            )
        return cls(
            _filled(job, "input", job.input), _filled(job, "output", job.output), _state(job, job.output)
        )


def _filled(job: Job, key: str, spec: Spec) -> Spec:
    given = {name: getattr(spec, name) for name in ("path", "database", "table")}
    with job.blame(key):
        return spec.model_copy(
            update={name: render_params(text, job.params) for name, text in given.items() if text}
        )


def labels_input(job: Job, spec: InputSpec) -> InputSpec:
    return _filled(job, "labels", spec)


def picture_folders(job: Job) -> list[Path]:
    """The job's folder, and its input's: for a glob, the part before the first wildcard."""
    try:
        spec = job.input and _filled(job, "input", job.input)
    except JobError:  # a SQL function reads no input, and so may lack its parameters
        spec = None
    written = spec and (spec.path or spec.database)
    if not written or "://" in written:
        return [job.base]
    place = job.base / Path(written).expanduser()
    if not place.exists():
        fixed = takewhile(
            lambda part: not re.search(r"[*?\[]", part), Path(written).expanduser().parent.parts
        )
        return [job.base, job.base.joinpath(*fixed)]
    return [job.base, place if place.is_dir() else place.parent]


def state_folder(job: Job) -> Path | None:
    """The folder that the job's `state` names, if it names one."""
    if job.state is None:
        return None
    if "://" in job.state:
        raise job.error(("state",), "must be a local or mounted folder.")
    with job.blame("state"):
        return job.base / Path(render_params(job.state, job.params)).expanduser()


def known_state(job: Job) -> Path | None:
    """The state of the job's runs, for one whose job may lack an input, an output or a parameter."""
    return _state(job, job.output) if job.output else state_folder(job)


def _state(job: Job, output: OutputSpec) -> Path:
    if named := state_folder(job):
        return named
    # The state lies above every parameter, so that each day's run finds the answers of the days before.
    place = (output.path or output.database or "").rstrip("/")
    fixed = place.partition("{{")[0].partition("{%")[0]
    folder = fixed[: fixed.rfind("/") + 1]
    if "://" in place:
        return user_cache() / "state" / hashlib.sha256(folder.encode()).hexdigest()[:16] / job.name
    return job.base / Path(folder).expanduser() / ".batchgen" / job.name
