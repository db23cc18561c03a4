"""Reading one sheet of an Excel or OpenDocument workbook, with each cell as text."""

import logging
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal
from io import BytesIO
from itertools import chain, islice, pairwise
from pathlib import Path
from xml.etree.ElementTree import iterparse

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from batchgen.errors import JobError
from batchgen.io.batches import Spool
from batchgen.io.files import InputFile
from batchgen.io.sources.cell_rows import TITLE_PASSED, CellRows, Row
from batchgen.io.sources.csv_layout import find_header, is_blank
from batchgen.io.specs import InputSpec

log = logging.getLogger(__name__)

_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


@dataclass(frozen=True)
class _Merge:
    """Cells that show one value. Rows count from 1 as the sheet does, and columns from its first used one."""

    rows: range
    columns: range


def read_workbook(file: InputFile, spec: InputSpec, scratch: Path, limit: int | None) -> Spool:
    with file.stream() as stream:
        content = BytesIO(stream.read())
    try:
        book = CalamineWorkbook.from_filelike(content)
        sheet = _choose_sheet(book, spec.sheet, file.name)
    except PasswordError as error:
        raise JobError(f"{file.name} is protected by a password. Save a copy without one.") from error
    except CalamineError as error:
        raise file.failure(error, "a workbook") from error
    if _lacks_results(book, sheet, content):
        log.warning(
            "%s, sheet %r, has formulas that may never have been calculated, which read as NULL or 0."
            " Open it in a spreadsheet program and save it.",
            *(file.name, sheet.name),
        )
    table = CellRows(spec, lambda row: f"{file.name}, sheet {sheet.name!r}, row {row}")
    merges = _merges(sheet, content)
    first = (spec.skip or 0) + 1
    if spec.header and spec.skip is None and sheet.start:
        first = find_header(cells for _, cells in _rows(sheet)) + 1
        # A name that is merged downwards stands beside two rows of names, of which the lower is the header.
        first = max((merge.rows[-1] for merge in merges if merge.rows[0] == first), default=first)
        if first > sheet.start[0] + 1:
            log.warning(TITLE_PASSED, table.where(first))
    rows = _filled(_rows(sheet), merges, first)
    return table.park((row for row in rows if not is_blank(row[1])), scratch, limit)


def headings(path: Path) -> list[str]:
    """The columns' names on all of a workbook's sheets; none if it cannot be read."""
    names: list[str] = []
    with suppress(CalamineError, OSError), CalamineWorkbook.from_path(path) as book:
        for sheet in map(book.get_sheet_by_name, book.sheet_names):
            grid = [cells for _, cells in islice(_rows(sheet), 200)]
            names += filter(None, map(str.strip, grid[find_header(grid)] if grid else ()))
    return names


def _choose_sheet(book: CalamineWorkbook, wanted: str | int | None, file: str) -> CalamineSheet:
    names = book.sheet_names
    if wanted is not None:
        if isinstance(wanted, int) and 1 <= wanted <= len(names):
            return book.get_sheet_by_index(wanted - 1)
        for name in names:
            if name.strip().casefold() == str(wanted).strip().casefold():
                return book.get_sheet_by_name(name)
        raise JobError(f"{file} has no sheet {wanted!r}. It has: {', '.join(names)}.")
    sheets = (
        book.get_sheet_by_name(each.name)
        for each in book.sheets_metadata
        if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible
    )
    filled = (sheet for sheet in sheets if not all(is_blank(cells) for _, cells in _rows(sheet)))
    first = next(filled, None)
    if first is not None and (others := [sheet.name for sheet in filled]):
        raise JobError(
            f"{file} has several sheets with data: {', '.join([first.name, *others])}."
            f" Choose one with `sheet`, as in `{{path: {Path(file).name}, sheet: {first.name}}}`,"
            " or hide the others."
        )
    return book.get_sheet_by_index(0) if first is None else first


def _rows(sheet: CalamineSheet) -> Iterator[Row]:
    return enumerate((list(map(_shown, row)) for row in (sheet.iter_rows() if sheet.start else ())), 1)


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
        digits = repr(value or 0.0).removesuffix(".0") if value.is_integer() else f"{value:.15g}"
        return format(Decimal(digits), "f") if "e" in digits and 1e-20 < abs(value) < 1e21 else digits
    if isinstance(value, timedelta):
        minutes, seconds = divmod(abs(value), timedelta(minutes=1))
        clock = time(second=seconds.seconds, microsecond=seconds.microseconds)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{_shown(clock)[6:]}"
    if isinstance(value, datetime | time) and value.microsecond:
        return str(value).rstrip("0")
    return str(value)


def _lacks_results(book: CalamineWorkbook, sheet: CalamineSheet, content: BytesIO) -> bool:
    """openpyxl and XlsxWriter calculate nothing, and ask Excel to. Both number their sheets in order."""
    names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    with suppress(zipfile.BadZipFile, KeyError, ValueError), zipfile.ZipFile(content) as archive:
        if b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"):
            with archive.open(f"xl/worksheets/sheet{names.index(sheet.name) + 1}.xml") as xml:
                blocks = chain([b""], iter(lambda: xml.read(1 << 20), b""))
                return any(b"</f>" in before[-3:] + block for before, block in pairwise(blocks))
    return False


def _filled(rows: Iterable[Row], merges: Iterable[_Merge], first: int) -> Iterator[Row]:
    """The rows from `first` on, with a merged cell's value in each row and column that it covers."""
    coming = sorted(merges, key=lambda merge: -merge.rows[0])
    current: list[tuple[_Merge, str]] = []
    above: list[str] = []
    for number, cells in rows:
        is_covered = bool(current) and is_blank(cells)
        while coming and coming[-1].rows[0] == number:
            if (merge := coming.pop()).columns[0] in range(len(cells)):
                current.append((merge, cells[merge.columns[0]]))
        current = [(merge, value) for merge, value in current if number in merge.rows]
        for merge, value in current:
            covered = slice(merge.columns.start, merge.columns.stop)
            cells[covered] = [value] * len(cells[covered])
        # Where every cell is merged with the one above it, the two rows show as one.
        if number >= first and not (is_covered and cells == above):
            yield number, (above := cells)


def _merges(sheet: CalamineSheet, content: BytesIO) -> list[_Merge]:
    corners = sheet.merged_cell_ranges
    if corners is None:
        corners = list(_ods_merges(content, sheet.name))
    start = sheet.start[1] if sheet.start else 0
    return [
        _Merge(range(top + 1, bottom + 2), range(left - start, right - start + 1))
        for (top, left), (bottom, right) in corners
    ]


def _ods_merges(content: BytesIO, sheet: str) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The first and last cell of each merge, which calamine does not report for OpenDocument."""
    with zipfile.ZipFile(content) as archive:
        if "content.xml" not in archive.namelist():
            return
        row, is_wanted = 0, False
        for event, element in iterparse(archive.open("content.xml"), ("start", "end")):
            if element.tag == f"{_ODS}table":
                row, is_wanted = 0, element.get(f"{_ODS}name") == sheet
            elif element.tag == f"{_ODS}table-row" and event == "end":
                column = 0
                for cell in element if is_wanted else ():
                    down = int(cell.get(f"{_ODS}number-rows-spanned", 1))
                    across = int(cell.get(f"{_ODS}number-columns-spanned", 1))
                    if down * across > 1:
                        yield (row, column), (row + down - 1, column + across - 1)
                    column += int(cell.get(f"{_ODS}number-columns-repeated", 1))
                row += int(element.get(f"{_ODS}number-rows-repeated", 1))
                element.clear()
