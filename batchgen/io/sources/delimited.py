"""Reading CSV and TSV."""

import csv
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from batchgen.errors import JobError
from batchgen.io.sources.cell_rows import TITLE_PASSED, CellRows, Row
from batchgen.io.sources.csv_layout import CsvLayout, find_layout, is_blank
from batchgen.io.sources.source import Source
from batchgen.io.sources.text import TextFile
from batchgen.io.specs import InputSpec

log = logging.getLogger(__name__)

MAX_FIELD_CHARACTERS = 256 << 20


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
        log.warning(TITLE_PASSED, text.where(layout.skip + 1))
    return table


@dataclass(frozen=True)
class _CsvTable:
    text: TextFile
    layout: CsvLayout
    spec: InputSpec

    def park(self, scratch: Path, limit: int | None) -> Source:
        return CellRows(self.spec, self.text.where, self._advice).park(self._rows(), scratch, limit)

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

    def _advice(self, line: int, is_short: bool) -> str:
        if is_short:
            advice = "Put quotes around text with a line break, or set `pad_rows: true` to fill in NULL."
        else:
            advice = f"Put quotes around text that holds {self.layout.delimiter!r}, or set `delimiter`."
        if self.spec.header and line <= self.layout.skip + 5:
            advice += " If the header is further down, set `skip` to the number of lines above it."
        return advice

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
