"""A folder of Parquet parts, wherever it is going."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import Cursor
from batchgen.io.remote import REPLACING, remote_error
from batchgen.io.sinks.writers import read_metadata, write_table
from batchgen.io.specs import OutputSpec

_PART = re.compile(r"part-\d{5,}\.parquet")
# What other tools leave in any folder that they open, and our own markers.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "_SUCCESS", REPLACING)


def part_name(number: int) -> str:
    return f"part-{number:05d}.parquet"


def is_part(name: str) -> bool:
    return bool(_PART.fullmatch(name))


def write_parts(
    folder: Path,
    spec: OutputSpec,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    metadata: dict[str, Any],
) -> Iterator[Path]:
    """Yields each part when it is complete. An empty table is one part, which holds the types."""
    rows, number = Cursor(batches), 0
    while number == 0 or rows.has_more():
        path = folder / part_name(number)
        write_table(path, "parquet", spec, schema, rows.take(spec.rows_per_part), metadata)
        yield path
        number += 1


def check_only_ours(folder: str, names: Sequence[str], open_part: Callable[[str], pa.NativeFile]) -> None:
    """The whole folder is replaced, so it must hold nothing that batchgen did not write."""
    is_marked, first = REPLACING in names, part_name(0)
    try:
        is_marked = is_marked or (
            first in names and read_metadata(lambda: open_part(first), "parquet") is not None
        )
    except (OSError, pa.ArrowException) as error:
        name = f"{folder.rstrip('/')}/{first}"
        if "AWS Error" in str(error):
            raise remote_error("read", name, error) from error
        raise JobError(
            f"Cannot read {name} to tell whether batchgen wrote it: {str(error).rstrip('.')}."
            " Make it readable, or remove the folder."
        ) from error
    if foreign := sorted(name for name in names if name not in _LITTER and not (is_marked and is_part(name))):
        raise JobError(
            f"The output folder {folder} holds {foreign[0]}, which batchgen did not write and would delete."
            " Move it away, or name a new folder."
        )
