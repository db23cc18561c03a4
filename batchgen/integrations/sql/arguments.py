"""A SQL function's arguments: their values, and which of a prompt's variables each stands for."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.columns import match_name
from batchgen.io.duck_types import in_utc
from batchgen.job.spec import Job
from batchgen.prompts.cells import read_column
from batchgen.questions.binding import prompt_variables


def read_rows(columns: Sequence[pa.ChunkedArray]) -> list[tuple[Any, ...]]:
    """The same values as a job would read from the database, whatever the session's time zone."""
    portable = (c if c.type == in_utc(c.type) else c.cast(in_utc(c.type)) for c in columns)
    return list(zip(*map(read_column, portable), strict=True))


def argument_names(name: str, job: Job, args: Sequence[str] | None) -> list[str]:
    """The variables in the order of the arguments. Editing a prompt must never swap them unnoticed."""
    variables = prompt_variables(job)
    if args is None:
        if len(variables) == 1:
            return variables
        if not variables:
            raise job.error(
                ("prompt",), "has no variable to pass an argument to. Add one, such as {{ text }}."
            )
        raise JobError(
            f"`{name}` has several variables, so it needs their order: args={variables}, "
            f"or on the command line --job '{name}({', '.join(variables)})=FILE'."
        )
    names = [args] if isinstance(args, str) else args
    if not isinstance(names, Sequence) or not names or not all(isinstance(each, str) for each in names):
        raise JobError(f"`args` should list the prompt's variables in order, such as {variables}.")
    if repeated := [each for each in names if names.count(each) > 1]:
        raise JobError(f"The arguments of `{name}` have `{repeated[0]}` twice. List each variable once.")
    if missing := [each for each in variables if each != "row" and not match_name(names, each)]:
        raise JobError(
            f"The prompt of `{name}` uses `{missing[0]}`, which is not among its arguments "
            f"({', '.join(names)}). List each of these once: {', '.join(variables)}."
        )
    return list(names)
