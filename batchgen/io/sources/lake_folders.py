"""Recognising a Delta Lake, Iceberg or Hudi table, whose files also hold deleted and replaced rows."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from batchgen.errors import JobError
from batchgen.io.files import InputFile
from batchgen.io.remote import SCHEME

log = logging.getLogger(__name__)

TITLES = {"delta": "Delta Lake", "iceberg": "Iceberg", "hudi": "Hudi"}
ICEBERG_METADATA = ".metadata.json"

Lister = Callable[[str], list[str] | None]
"""Gives the names in a folder, or None where there is no folder to be seen."""


def lister(remote: Any) -> Lister:
    """For the local disk, or for a pyarrow file system."""

    @cache
    def names_in(folder: str) -> list[str] | None:
        with suppress(OSError):
            if not remote:
                return os.listdir(folder)  # noqa: PTH208
            from pyarrow.fs import FileSelector

            return [info.base_name for info in remote.get_file_info(FileSelector(folder))]
        return None

    return names_in


def lake_format(folder: str, names_in: Lister) -> str | None:
    if names_in(f"{folder}/_delta_log") is not None:
        return "delta"
    if names_in(f"{folder}/.hoodie") is not None:
        return "hudi"
    if any(name.endswith(ICEBERG_METADATA) for name in names_in(f"{folder}/metadata") or ()):
        return "iceberg"
    return None


def refuse_lake_files(
    files: Iterable[InputFile], named: str | None, names_in: Lister, *, alone: bool
) -> None:
    """`named` is the job's `format`. One file that the job names itself is read, with a warning."""
    folders = {
        (SCHEME if file.remote else "", str(folder))
        for file in files
        if (named or file.format) == "parquet"
        for folder in PurePosixPath(file.path if file.remote else os.path.realpath(file.path)).parents[:-1]
    }
    for scheme, folder in sorted(folders):
        if format_ := lake_format(folder, names_in):
            problem = (
                f"The {TITLES[format_]} table {scheme}{folder} keeps deleted and replaced rows in its files."
            )
            if format_ == "hudi":
                problem += " batchgen cannot read Hudi, so export the table to Parquet."
            else:
                problem += " Name that folder as the input, with no `format`, to read its current rows."
            if not alone:
                raise JobError(problem)
            log.warning("%s", problem)
