"""Columns that a file's path gives it: Hive partitions such as `year=2024/`, and the file's own name."""

import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from batchgen.io.files import InputFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PARTITION = re.compile(r"([^=]+)=(.*)")


def partition_columns(files: Sequence[InputFile]) -> dict[str, pa.Array]:
    """For each partition key, its value for each file."""
    found = [_partitions(file.shown) for file in files]
    names = dict.fromkeys(name for values in found for name in values)
    return {name: pa.array([values.get(name) for values in found], pa.string()) for name in names}


def narrowed(values: pa.Array) -> pa.Array:
    """As integers or dates where every value would be written back the same, so `007` stays text."""
    for type_ in (pa.int64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            if values.null_count < len(values) and values.cast(type_).cast(pa.string()).equals(values):
                return values.cast(type_)
    return values


def _partitions(path: str) -> dict[str, str | None]:
    matches = filter(None, map(_PARTITION.fullmatch, path.split("/")[:-1]))
    return {unquote(match[1]): None if match[2] == _NULL else unquote(match[2]) for match in matches}
