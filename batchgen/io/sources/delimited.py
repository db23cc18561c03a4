"""Reading CSV and TSV. Every column is text unless the job's `types` says otherwise, so `007` stays `007`."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS, spool
from batchgen.io.columns import distinct_names
from batchgen.io.sources.casts import parse_types, retyped
from batchgen.io.sources.csv_layout import CsvLayout, find_layout, is_blank
from batchgen.io.sources.source import Source
from batchgen.io.sources.text import TextFile, typed_batch
from batchgen.io.specs import InputSpec

log = logging.getLogger(__name__)

MAX_FIELD_CHARACTERS = 256 << 20

_UNIT = re.compile(r"[$€£¥%]|[(\[]\D{1,8}[)\]]")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)

Row = tuple[int, list[str]]
"""The line where a row starts, and its cells."""


class _Ambiguous(JobError):
    """The file reads two ways, so trying the other would be a guess."""


def read_delimited(
    text: TextFile, spec: InputSpec, scratch: Path, limit: int | None, *, tabs: bool
) -> Source:
    # The csv module keeps this limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))

    with text.open() as lines:
        layout = find_layout(lines, spec, tabs=tabs)
    try:
        table = _CsvTable(text, layout, spec).park(scratch, limit)
    except JobError as error:
        if isinstance(error, _Ambiguous) or layout.delimiter != "\t" or spec.quote is not None:
            raise
        # Many programs write TSV with no quoting, where a quote is a character like any other.
        with suppress(JobError):
            return _CsvTable(text, replace(layout, quote=""), spec).park(scratch, limit)
        raise
    if layout.has_title:
        log.warning("%s was taken as the header. If it is not, set `skip`.", text.where(layout.skip + 1))
    return table


@dataclass(frozen=True)
class _CsvTable:
    text: TextFile
    layout: CsvLayout
    spec: InputSpec

    def park(self, scratch: Path, limit: int | None) -> Source:
        rows = self._rows()
        first = next(rows, None)
        header = first[1] if first and self.spec.header else [""] * len(first[1] if first else ())
        if first and not self.spec.header:
            rows = chain([first], rows)
        given = list(self.spec.names or (" ".join(name.lstrip("\ufeff").split()) for name in header))
        if first and self.spec.header and len(given) != len(header):
            raise self.text.error(
                first[0], f"the header has {len(header)} fields, but `names` has {len(given)}."
            )
        names = distinct_names([name or f"column_{number}" for number, name in enumerate(given, 1)])
        schema = pa.schema([(name, pa.string()) for name in names])
        # Spreadsheets add columns with no name and no values.
        empty = {name for name, written in zip(names, given, strict=True) if self.spec.header and not written}
        types = parse_types(self.spec.types)

        def batches() -> Iterator[pa.RecordBatch]:
            for lines, batch in self._batches(islice(self._watched(rows), limit), schema):
                empty.difference_update([name for name in empty if batch[name].null_count < len(batch)])
                yield typed_batch(self.text, batch, lines, types)

        parked = spool(scratch, retyped(schema, types), batches())
        return replace(parked, schema=pa.schema(field for field in parked.schema if field.name not in empty))

    def _rows(self) -> Iterator[Row]:
        layout, start = self.layout, self.layout.skip + 1
        may_be_unquoted = layout.delimiter == "\t" and self.spec.quote is None
        with self.text.open() as lines:
            reader = layout.reader(islice(lines, layout.skip, None), strict=True)
            try:
                for cells in reader:
                    end = layout.skip + reader.line_num
                    if end > start and may_be_unquoted:
                        self._check_one_reading(cells, start, end)
                    if not is_blank(cells):
                        yield start, cells
                    start = end + 1
            except csv.Error as error:
                raise self._quote_error(error, start, layout.skip + reader.line_num) from error

    def _watched(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Points out a spreadsheet's rows of units and totals, which only its author can tell from data."""
        message = "%s looks like a row of %s. It is read as data; if it is not, remove it."
        line, cells = 0, list[str]()
        for number, (line, cells) in enumerate(rows):
            if number == 0 and all(_UNIT.fullmatch(cell.strip()) for cell in cells if cell.strip()):
                log.warning(message, self.text.where(line), "units")
            yield line, cells
        if len(cells) > 1 and _TOTAL.fullmatch(next(filter(None, map(str.strip, cells)))):
            log.warning(message, self.text.where(line), "totals")

    def _batches(self, rows: Iterator[Row], schema: pa.Schema) -> Iterator[tuple[list[int], pa.RecordBatch]]:
        nulls, width = {"", *self.spec.null_values}, len(schema)
        while True:
            lines, held, size = [], [], 0
            for line, cells in islice(rows, BATCH_ROWS):
                lines.append(line)
                held.append(cells if len(cells) == width else self._fitted(line, cells, width))
                if (size := size + sum(map(len, cells))) > BATCH_BYTES:
                    break
            if not held:
                return
            columns = [
                [None if cell in nulls else cell for cell in column] for column in zip(*held, strict=True)
            ]
            yield lines, pa.record_batch(columns, schema=schema)

    def _fitted(self, line: int, cells: list[str], width: int) -> list[str]:
        if len(cells) > width and not "".join(cells[width:]).strip():
            return cells[:width]
        if len(cells) < width and self.spec.pad_rows:
            return cells + [""] * (width - len(cells))
        if len(cells) < width:
            advice = "Put quotes around text with a line break, or set `pad_rows: true` to fill in NULL."
        else:
            advice = f"Put quotes around text that holds {self.layout.delimiter!r}, or set `delimiter`."
        if self.spec.header and line <= self.layout.skip + 5:
            advice += " If the header is further down, set `skip` to the number of lines above it."
        table = f"the header on line {self.layout.skip + 1}" if self.spec.header else "the table"
        count = f"{len(cells)} field{'s' * (len(cells) != 1)}"
        raise self.text.error(line, f"the row has {count}, but {table} has {width}. {advice}")

    def _check_one_reading(self, cells: Sequence[str], start: int, end: int) -> None:
        lines = "\t".join(cells).splitlines()
        if len(cells) > 1 and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
            raise _Ambiguous(
                f"{self.text.where(start)}: this is one row with quoted text that ends on line {end}, or"
                " several rows with quotes in their text."
                " Set `quote: '\"'` for one, or `quote: ''` for several."
            )

    def _quote_error(self, error: csv.Error, start: int, end: int) -> JobError:
        if "expected after" in str(error):
            problem = "text follows the closing quote" + (f" on line {end}" if end > start else "")
        else:
            problem = "a quote opens here and is never closed"
        return self.text.error(
            start,
            f'{problem}. Inside quoted text, write a quote as "". If the file writes it as \\", set'
            " `escape: '\\'`; if it does not quote at all, set `quote: ''`.",
        )
