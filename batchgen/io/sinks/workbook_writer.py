"""Writing an Excel workbook. A value that a typed cell would change is written as text."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa
from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from batchgen.errors import JobError
from batchgen.io.sinks.text_writers import cell_texts, plain

MAX_ROWS = 1_048_575  # below the header
MAX_COLUMNS = 16_384
MAX_CHARACTERS = 32_767
_DIGITS = 15
_FIRST_DAY = "1900-03-01"  # Excel's calendar is wrong before it
_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss"}
_ELSEWHERE = "Write to a .parquet or .csv file"


def check_sheet(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Raises unless one sheet holds all of it. `batches` may have only some of the columns."""
    if len(schema) > MAX_COLUMNS:
        raise JobError(f"A sheet holds {MAX_COLUMNS:,} columns, and the output has more. {_ELSEWHERE}.")
    for _ in _fitting(batches):
        pass


def write_workbook(file: Any, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with tempfile.TemporaryDirectory(prefix="batchgen-") as folder:
        book = Workbook(file, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
        formats = {kind: book.add_format({"num_format": pattern}) for kind, pattern in _FORMATS.items()}
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_row(0, None, book.add_format({"bold": True}))
        for column, name in enumerate(schema.names):
            sheet.set_column(column, column, min(max(len(name) + 2, 20), 60))
            _write_text(sheet, 0, column, name)
        rows = (cells for columns in _fitting(batches) for cells in zip(*columns, strict=True))
        for row, cells in enumerate(rows, 1):
            for column, value in enumerate(cells):
                if isinstance(value, str):
                    _write_text(sheet, row, column, value)
                elif value is not None:
                    sheet.write(row, column, value, formats.get(type(value)))
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the system's own error, which tells a full disk


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would take this for its own markup and paste it into the sheet's XML.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text)


def _fitting(batches: Iterable[pa.RecordBatch]) -> Iterator[list[list[Any]]]:
    """The cells of each batch, by column."""
    done = 0
    for batch in batches:
        if done + batch.num_rows > MAX_ROWS:
            raise JobError(f"A sheet holds {MAX_ROWS:,} rows, and the output has more. {_ELSEWHERE}.")
        columns = [_cells(plain(array)) for array in batch.columns]
        for name, cells in zip(batch.schema.names, columns, strict=True):
            for row, cell in enumerate(cells, done + 1):
                if isinstance(cell, str) and len(cell.encode("utf-16-le")) > 2 * MAX_CHARACTERS:
                    raise JobError(
                        f"Row {row:,} of the column {name!r} is longer than the {MAX_CHARACTERS:,} characters"
                        f" that an Excel cell holds. {_ELSEWHERE}, or leave the column out of `keep`."
                    )
        done += batch.num_rows
        yield columns


def _cells(array: pa.Array) -> list[Any]:
    type_ = array.type
    if pa.types.is_boolean(type_):
        return list(array.to_pylist())
    texts = cell_texts(array)
    if pa.types.is_floating(type_):
        return [text and (float(text) if Decimal(text).is_finite() else text) for text in texts]
    if pa.types.is_integer(type_) or pa.types.is_decimal(type_):
        return [text and (float(text) if _digit_count(text) <= _DIGITS else text) for text in texts]
    if pa.types.is_time(type_):
        return [text and _moment(time, text) for text in texts]
    if pa.types.is_date(type_) or (pa.types.is_timestamp(type_) and not type_.tz):
        kind = date if pa.types.is_date(type_) else datetime
        return [text and (_moment(kind, text) if text >= _FIRST_DAY else text) for text in texts]
    return texts


def _digit_count(number: str) -> int:
    whole, _, fraction = number.lstrip("-").partition(".")
    return len((whole + fraction.rstrip("0")).lstrip("0"))


def _moment(kind: type[date] | type[time], text: str) -> date | time | str:
    """Excel keeps milliseconds, and years of four digits."""
    with suppress(ValueError):
        if len(text.partition(".")[2].rstrip("0")) <= 3:
            return kind.fromisoformat(text)
    return text
