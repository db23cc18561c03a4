"""The arguments that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from batchgen.cli.terminal import Command
from batchgen.errors import JobError

if TYPE_CHECKING:
    from batchgen.job.spec import Job

set_option = click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a job's key.")
limit_option = click.option(
    "--limit", type=click.IntRange(min=0), metavar="N", help="Use only the first N input rows."
)


@dataclass(frozen=True)
class JobArguments:
    file: str
    output: str | None
    settings: Sequence[str]
    params: Sequence[str]

    def load(self) -> "Job":
        from batchgen.job.file import load_job

        return load_job(self.file, settings=self.settings, params=named(self.params), output=self.output)


def named(params: Sequence[str]) -> dict[str, str]:
    if wrong := [param for param in params if "=" not in param[1:]]:
        raise JobError(f"--param takes NAME=VALUE, such as day=2026-01-31, not `{wrong[0]}`.")
    return dict(param.split("=", 1) for param in params)


def job_arguments(command: Command) -> Command:
    """Adds JOB, --output, --set and --param, and passes them on as `job`."""

    @click.argument("file", metavar="JOB", type=click.Path(readable=False))
    @click.option("-o", "--output", metavar="PATH", help="The output's place, instead of the job's own.")
    @set_option
    @click.option("--param", "params", multiple=True, metavar="NAME=VALUE", help="Give a parameter a value.")
    @wraps(command)
    def wrapper(
        file: str, output: str | None, settings: Sequence[str], params: Sequence[str], **rest: Any
    ) -> None:
        command(job=JobArguments(file, output, settings, params), **rest)

    return wrapper
