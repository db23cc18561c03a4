"""Columns that a file's path gives it: Hive partitions such as `year=2024/`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa

from batchgen.io.files import InputFile
from batchgen.io.sources.lake_folders import Lister

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "null")
_PARTITION = re.compile(r"([^=]+)=(.*)")
_CALENDAR = re.compile(r"(.*_)?(year|quarter|month|week|day|hour|minute|y+|m+|d+|h+)", re.IGNORECASE)


def partition_columns(files: Sequence[InputFile]) -> dict[str, pa.Array]:
    """For each partition key, its value for each file."""
    found = [dict(_partitions(file.shown.split("/")[:-1])) for file in files]
    names = dict.fromkeys(name for values in found for name in values)
    return {name: pa.array([values.get(name) for values in found], pa.string()) for name in names}


def neighbours(files: Sequence[InputFile], names_in: Lister) -> list[tuple[str, str | None]]:
    """The keys and values of the partitions beside those that are read."""
    parents = {
        str(real.parent)
        for file in files
        for shown, real in zip(
            PurePosixPath(file.shown).parents, PurePosixPath(file.path).parents, strict=False
        )
        if "=" in shown.name
    }
    # A name with these is a file or a marker, such as day=1.csv or day=1_$folder$.
    return _partitions(n for parent in parents for n in names_in(parent) or () if not re.search("[.$]", n))


def narrowed(key: str, values: pa.Array, beside: Iterable[tuple[str, str | None]]) -> pa.Array:
    """As integers or dates where every value would be written back the same, so `007` stays text.

    The partitions `beside` count too, so that a job which reads one a day gets the same type each day.
    """
    found = (*values.to_pylist(), *(value for name, value in beside if name == key))
    texts = {text for text in found if text is not None}
    if _CALENDAR.fullmatch(key) and all(re.fullmatch("[0-9]{1,2}|[1-9][0-9]{3}", text) for text in texts):
        return values.cast(pa.int64())  # month=09
    known = pa.array(texts, pa.string())
    for type_ in (pa.int64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            if texts and known.cast(type_).cast(pa.string()).equals(known):
                return values.cast(type_)
    return values


def _partitions(folders: Iterable[str]) -> list[tuple[str, str | None]]:
    matches = filter(None, map(_PARTITION.fullmatch, folders))
    return [(unquote(match[1]), None if match[2] in _NULLS else unquote(match[2])) for match in matches]
