"""What surrounds a request's body: its `custom_id`, its address and its model."""

import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchgen.errors import BatchgenError, JobError
from batchgen.integrations.openai_batch.lines import Refusal, read_lines
from batchgen.io.files import InputFile

URL = "/v1/chat/completions"


def custom_id_of(request: Mapping[str, Any]) -> str:
    """As JSON, so that it goes back out exactly as it came in."""
    value = request.get("custom_id")
    if not isinstance(value, str) and type(value) is not int:
        raise Refusal("missing_required_parameter", "The line needs a `custom_id` that is text.", "custom_id")
    return json.dumps(value)


def body_of(request: Mapping[str, Any]) -> dict[str, Any]:
    if str(request.get("method") or "POST").upper() != "POST":
        raise Refusal("invalid_method", "`method` should be POST.", "method")
    url = str(request.get("url") or URL)
    # Azure's files leave the version out.
    if not url.partition("?")[0].rstrip("/").endswith(URL.removeprefix("/v1/")):
        raise Refusal("invalid_url", f"`url` is {url[:80]}, and only {URL} is supported.", "url")
    if not isinstance(body := request.get("body"), dict):
        raise Refusal("missing_required_parameter", "The line needs a `body` that is an object.", "body")
    return body


def choose_model(file: InputFile, given: str | None) -> str | None:
    """The model for the whole file, or None for an empty file. Refuses a file that holds no request."""
    first_problem = None
    for line in read_lines(file):
        try:
            request = line.parse()
            custom_id_of(request)
            named = body_of(request).get("model")
            if given or (named and isinstance(named, str)):
                return given or named
            raise Refusal("missing_required_parameter", "It names no `model`. Pass --model.")
        except Refusal as refusal:
            first_problem = first_problem or f"Line {line.number}: {refusal}"
    if first_problem:
        raise JobError(f"{file.name} holds no request that can be run. {first_problem}")
    return None


class SeenIds:
    """Finds a repeated `custom_id`, in memory that does not grow with the file."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "custom-ids.sqlite"
        self._database = sqlite3.connect(self._path)
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("PRAGMA synchronous = OFF")
        self._execute("PRAGMA cache_size = -32000")
        self._execute("CREATE TABLE seen (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def add(self, custom_id: str, line: int) -> None:
        if not self._execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", custom_id, line).rowcount:
            (first,) = self._execute("SELECT line FROM seen WHERE id = ?", custom_id).fetchone()
            message = f"Line {first:,} has the same `custom_id`. Give each request its own."
            raise Refusal("duplicate_custom_id", message, "custom_id")

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise BatchgenError(
                f"Cannot write {self._path}: {error}. Free some space and run again."
            ) from error
