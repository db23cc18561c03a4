"""Puts the functions into a DuckDB connection."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.func import ARROW, SPECIAL
from duckdb.sqltypes import BOOLEAN, VARCHAR, DuckDBPyType

from batchgen.errors import JobError
from batchgen.integrations.sql.answering_thread import Activity, AnsweringThreads
from batchgen.integrations.sql.job_function import JobFunction
from batchgen.integrations.sql.llm_functions import LlmFunctions
from batchgen.job.file import load_job
from batchgen.job.spec import Job

log = logging.getLogger(__name__)

_threads = AnsweringThreads()  # of every function that this module has put into a connection


def register(
    con: duckdb.DuckDBPyConnection,
    name: str,
    job: str | Path | Mapping[str, Any] | Job,
    *,
    args: Sequence[str] | None = None,
    params: Mapping[str, Any] | None = None,
    settings: Sequence[str] = (),
) -> Activity:
    """Make a job a SQL function, with one argument for each variable of its prompt.

    The function returns a STRUCT of the job's fields, `_status` and `_error`. `job` is a job file's path, a
    dict of its keys, or a `Job`, and needs no `input` or `output`. With several variables, `args` gives
    their order. `params` and `settings` are those of `batchgen.run`.

    Registering a name again replaces the function. A wrong job raises `JobError` now, and the weights load
    when a query first needs them.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*", name):
        raise JobError(f"{name!r} cannot name a SQL function. Use letters, digits and underscores.")
    function = JobFunction(name, load_job(job, settings=settings, params=params), args, _threads)
    result = con.from_arrow(pa.schema([("result", function.type)]).empty_table()).types[0]
    _create(con, name, function, len(function.arguments), result)
    return function.lookup.activity


def register_llm(
    con: duckdb.DuckDBPyConnection, model: str | Path | Mapping[str, Any], **keys: Any
) -> Activity:
    """Add `llm_choice(prompt, labels)`, `llm_bool(prompt)` and `llm_json(prompt, schema)`.

    The keywords are a job's `system`, `chat`, `max_tokens`, `thinking`, `temperature`, `top_p`, `top_k`,
    `seed`, `on_overflow`, `skip_empty`, `state` and `engine`. A row that fails gives NULL and a warning.
    """
    functions = LlmFunctions({"model": model, **keys}, _threads)
    _create(con, "llm_choice", functions.choice, 2, VARCHAR)
    _create(con, "llm_bool", functions.boolean, 1, BOOLEAN)
    _create(con, "llm_json", functions.json, 2, con.sqltype("JSON"))
    return functions.lookup.activity


def _create(
    con: duckdb.DuckDBPyConnection,
    name: str,
    function: Callable[..., pa.Array],
    arity: int,
    result: DuckDBPyType,
) -> None:
    def call(*columns: pa.ChunkedArray) -> pa.Array:
        return function(*columns)

    # DuckDB counts the parameters, and lets those without an annotation take any type.
    parameters = [inspect.Parameter(f"a{n}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in range(arity)]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    _free_name(con, name)
    # Without `side_effects`, DuckDB may move a call ahead of a subquery's filter, and so run it on every row.
    con.create_function(name, call, None, result, type=ARROW, null_handling=SPECIAL, side_effects=True)
    try:
        con.extract_statements(f"SELECT {name}(a)")
    except duckdb.ParserException:
        log.warning('`%s` is a word of SQL, so a query must quote it: "%s"(...).', name, name)


def _free_name(con: duckdb.DuckDBPyConnection, name: str) -> None:
    """DuckDB would add to a built-in function of the same name, and go on calling the built-in one."""
    with suppress(duckdb.InvalidInputException, duckdb.CatalogException):
        con.remove_function(name)
    taken = con.execute(
        "SELECT 1 FROM duckdb_functions() WHERE lower(function_name) = lower(?)"
        " AND function_type NOT IN ('table', 'table_macro', 'pragma') LIMIT 1",
        [name],
    ).fetchall()
    if taken:
        raise JobError(
            f"The database already has a function `{name}`, which is built in, is a macro, or belongs to "
            "another connection. Choose another name, or replace it on the connection that added it."
        )
