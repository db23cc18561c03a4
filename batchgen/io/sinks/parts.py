"""A folder of Parquet parts, wherever it is going."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import Cursor
from batchgen.io.remote import REPLACING
from batchgen.io.sinks.writers import write_table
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


def check_only_ours(folder: str, names: Iterable[str], *, is_marked: bool) -> None:
    """The whole folder is replaced, so it must hold nothing that batchgen did not write."""
    if foreign := sorted(name for name in names if name not in _LITTER and not (is_marked and is_part(name))):
        raise JobError(
            f"The output folder {folder} holds {foreign[0]}, which batchgen did not write and would delete."
            " Move it away, or name a new folder."
        )
