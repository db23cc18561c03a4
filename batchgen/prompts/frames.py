"""Turns a table in memory into Arrow, whichever library it comes from. Imports none of them."""

import io
import json
import logging
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from itertools import compress
from os import PathLike, fspath
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import conform
from batchgen.io.columns import distinct_names
from batchgen.io.duck_types import portable_field
from batchgen.prompts.cells import to_text

log = logging.getLogger(__name__)

_UNREADABLE = (TypeError, ValueError, OverflowError, pa.ArrowException)
_DAMAGED = b"\0"  # no picture, so a row that shows it fails alone
_ADVICE = "Pass a pyarrow table, a pandas or Polars frame, a DuckDB relation, or a dict of lists."


@dataclass(frozen=True)
class Frame:
    table: pa.Table
    index: Any = None  # a pandas frame's; its named levels are columns of `table` too

    def with_index(self, output: pa.Table, kept: Mapping[str, str], samples: int) -> pa.Table:
        """So that `to_pandas()` lines up with the input. pandas would join any other index wrongly."""
        if self.index is None:
            return output
        pandas = sys.modules["pandas"]
        index = self.index.repeat(samples) if samples > 1 else self.index
        if len(index) < output.num_rows:  # there is a row for each piece
            rows = (output["_piece"].to_numpy()[::samples] == 0).cumsum() - 1
            index = self.index.take(rows.repeat(samples))
        # A level whose name has gone to another column stays, without its name.
        names = [None if name is None else kept.get(str(name), str(name)) for name in index.names]
        clashing = set(output.column_names) - {kept.get(str(name)) for name in index.names}
        shell = pandas.DataFrame(index=index.set_names([None if n in clashing else n for n in names]))
        try:
            levels = pa.Table.from_pandas(shell)
        except _UNREADABLE:
            log.warning("The frame's index has no Arrow type, so the output has only its rows' order.")
            return output
        for field, column in zip(levels.schema, levels.columns, strict=True):
            if field.name not in output.column_names:
                output = output.append_column(field, column)
        metadata = levels.schema.pandas_metadata | {"column_indexes": []}
        return output.replace_schema_metadata({"pandas": json.dumps(metadata)})


def read_frame(data: Any) -> Frame:
    if isinstance(data, str | bytes | PathLike):
        raise JobError("`generate` takes a table in memory. For a file, give `batchgen.run` an `input`.")
    try:
        if _is(data, "pandas", "DataFrame", "Series"):
            return _from_pandas(data.to_frame() if data.ndim == 1 else data)
        return Frame(_as_table(data))
    except (*_UNREADABLE, OSError, duckdb.Error) as error:
        raise JobError(
            f"cannot read this {type(data).__name__} as a table: {str(error).rstrip('.')}. {_ADVICE}"
        ) from error


def _as_table(data: Any) -> pa.Table:
    if _is(data, "polars", "DataFrame", "LazyFrame", "Series"):
        return _from_polars(data)
    if isinstance(data, duckdb.DuckDBPyRelation):
        table = data.to_arrow_table().rename_columns(distinct_names(data.columns))
        schema = pa.schema(map(portable_field, table.column_names, table.schema, data.types))
        return pa.Table.from_batches((conform(batch, schema) for batch in table.to_batches()), schema)
    if isinstance(data, list) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    if isinstance(data, Mapping):
        return _from_columns(data.items())
    if not hasattr(data, "__arrow_c_stream__") and not hasattr(data, "__arrow_c_array__"):
        raise TypeError("it has no Arrow stream")
    return pa.table(data)


def _from_pandas(frame: Any) -> Frame:
    index = frame.index
    named = [(name, index.get_level_values(n)) for n, name in enumerate(index.names) if name is not None]
    shadowed = {str(name) for name in frame.columns}
    table = _from_columns(
        [*((name, level) for name, level in named if str(name) not in shadowed), *frame.items()]
    )
    is_plain = not named and index.equals(sys.modules["pandas"].RangeIndex(len(index)))
    return Frame(
        table, None if is_plain else index.set_names([None if str(n) in shadowed else n for n in index.names])
    )


def _from_polars(data: Any) -> pa.Table:
    polars = sys.modules["polars"]
    frame = (data.to_frame() if isinstance(data, polars.Series) else data).lazy().collect()
    # Polars would export an object as its address.
    return _from_columns(
        (column.name, column.to_list() if column.dtype == polars.Object else column.to_arrow())
        for column in frame.iter_columns()
    )


def _from_columns(columns: Iterable[tuple[object, Any]]) -> pa.Table:
    named = [(_name(label), values) for label, values in columns]
    return pa.table([_column(name, values) for name, values in named], [name for name, _ in named])


def _name(label: object) -> str:
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"`{name}` should be a list of values, with one for each row")
    are_objects = getattr(values, "dtype", object) == np.dtype(object)
    cells = list(values) if are_objects else values
    if are_objects and _holds_files(cells):
        cells = list(map(_as_file, cells))
    with suppress(*_UNREADABLE):
        array = pa.array(cells, from_pandas=True)
        if not (are_objects and _were_coerced(cells, array)):
            return array
    log.warning("The values of `%s` fit no single Arrow type, so they are read as text.", name)
    return pa.array(map(_text, cells), pa.string())


def _holds_files(cells: Iterable[Any]) -> bool:
    items = (item for cell in cells for item in (cell[:1] if isinstance(cell, list | tuple) else [cell]))
    first = next((item for item in items if item is not None and not isinstance(item, float)), None)
    return isinstance(first, PathLike) or _is(first, "PIL.Image", "Image")


def _as_file(cell: Any) -> Any:
    """A path as text, and one of Pillow's pictures as the bytes of a file that loses nothing."""
    if isinstance(cell, list | tuple):
        return list(map(_as_file, cell))
    if not _is(cell, "PIL.Image", "Image"):
        return fspath(cell) if isinstance(cell, PathLike) else cell
    try:
        file, upright = io.BytesIO(), import_module("PIL.ImageOps").exif_transpose(cell)
        upright.save(file, "PNG" if cell.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF")
    except (OSError, SyntaxError, ValueError):  # Pillow reads a file only when its pixels are wanted
        return _DAMAGED
    return file.getvalue()


def _were_coerced(cells: Iterable[Any], array: pa.Array) -> bool:
    """Arrow takes a number among dates for a date, and drops the time of a datetime among them."""
    if not pa.types.is_temporal(array.type):
        return False
    kinds = set(map(type, compress(cells, array.is_valid().to_pylist())))
    return len({datetime if issubclass(kind, datetime) else kind for kind in kinds}) > 1


def _text(value: object) -> str | None:
    if isinstance(value, np.ndarray):
        is_narrow = value.dtype in (np.float16, np.float32)  # whose 0.1 would become 0.10000000149011612
        value = (value.astype(str).astype(float) if is_narrow else value).tolist()
    pandas = sys.modules.get("pandas")
    missing = value is None or (pandas and value is pandas.NA) or value != value  # NaN and NaT
    return None if missing else to_text(value)


def _is(data: object, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, name) for name in classes))
