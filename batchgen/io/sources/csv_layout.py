"""Working out a CSV or TSV file's delimiter and header from its first lines.

The guesses only say where the table starts. Every row is then checked against the header.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from batchgen.io.specs import InputSpec

_DELIMITERS = ",\t;|"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 20
_MAX_TITLE_ROWS = 30
_YEAR = re.compile(r"(19|20)\d\d")


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    quote: str
    escape: str | None
    skip: int
    """Lines above the header, or above the first row if there is no header."""
    spaced: bool = False
    """Whether a space follows each delimiter."""
    has_title: bool = False

    def reader(self, lines: Iterable[str], *, strict: bool) -> Any:
        escape = None if self.escape == self.quote else self.escape
        if escape:
            # Before anything that needs no escape, as in C:\temp, the character is itself.
            own, special = re.escape(escape), re.escape(f"{escape}{self.quote}{self.delimiter}\r\n")
            escapes = re.compile(f"({own}[{special}])|{own}")
            lines = (escapes.sub(lambda found: found[1] or 2 * found[0], line) for line in lines)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=escape,
            skipinitialspace=self.spaced,
            strict=strict,
        )


@dataclass(frozen=True)
class _Row:
    above: int
    cells: Sequence[str]
    after_blank: bool

    @property
    def filled(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if cell.strip()}


def is_blank(cells: Sequence[str]) -> bool:
    # Old Windows tools end a file with Ctrl-Z.
    return not "".join(cells).strip().strip("\x1a")


def find_layout(lines: Iterator[str], spec: InputSpec, *, tabs: bool) -> CsvLayout:
    skip, delimiter = spec.skip or 0, spec.delimiter
    sample = _sample(islice(lines, skip, None))
    if sample and (hint := re.fullmatch(r'"?sep=([^"])"?[,;\t]*\s*', sample[0], re.IGNORECASE)):
        skip, delimiter, sample = skip + 1, delimiter or hint[1], sample[1:]
    usual = delimiter or ("\t" if tabs else ",")
    quote = '"' if spec.quote is None else spec.quote
    others = "" if delimiter else _DELIMITERS.replace(usual, "")
    layouts = [CsvLayout(each, quote, spec.escape, skip) for each in usual + others if each != quote]
    # Of equally good layouts, max takes the first, which has the delimiter that the file's name promises.
    return max((_judge(layout, sample, spec) for layout in layouts), key=lambda judged: judged[0])[1]


def find_header(grid: Iterable[Sequence[str]]) -> int:
    """The number of rows above a sheet's header."""
    filled = ((above, cells) for above, cells in enumerate(grid) if not is_blank(cells))
    rows: list[_Row] = []
    for above, cells in islice(filled, _SAMPLE_LINES):
        rows.append(_Row(above, cells, bool(rows) and rows[-1].above < above - 1))
    return rows[_sheet_header_index(rows)].above if rows else 0


def _sheet_header_index(rows: Sequence[_Row]) -> int:
    """A sheet's rows all have one length, so remarks beside the table must be told from its columns."""
    strict, lenient = _header_index(rows), _header_index(rows, sparse=0.5)
    words = len(" ".join(rows[0].cells).split())
    if strict > 1 and not lenient and words <= 2 and not any(row.after_blank for row in rows[: strict + 1]):
        return 0  # one column, with a remark beside one of its rows
    if strict or lenient:
        return strict or lenient
    # A title and a blank row, above a table that has values in one column only.
    is_apart = [row.after_blank for row in rows[1:3]] == [True, False]
    is_title = is_apart and len(rows[0].filled) == 1 and words > 1 and _are_names(rows[1].cells)
    return int(is_title and all(len(name.split()) <= 2 for name in rows[1].cells))


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    return sample


def _judge(layout: CsvLayout, sample: Sequence[str], spec: InputSpec) -> tuple[tuple[int, int], CsvLayout]:
    """How well the layout explains the sample, and the layout with its header found."""
    rows = list(_rows(replace(layout, spaced=True), sample))
    if not rows:
        return (0, 0), layout
    start = _header_index(rows) if spec.header and spec.skip is None else 0
    first = rows[start]
    width = len(first.cells)
    as_written = next(_rows(layout, sample[first.above :]), first).cells
    spaced = width > 1 and all(cell.startswith(" ") for cell in as_written[1:])
    agreeing = sum(len(row.cells) == width for row in rows[start:])
    # With no header, one stray semicolon in a column of sentences must not split them all.
    splits = width > 1 and (spec.header or 2 * agreeing > len(rows))
    found = replace(layout, skip=layout.skip + first.above, spaced=spaced, has_title=start > 0)
    return (agreeing, width) if splits else (0, 0), found


def _rows(layout: CsvLayout, sample: Sequence[str]) -> Iterator[_Row]:
    reader = layout.reader(sample, strict=False)
    above, after_blank = 0, False
    with suppress(csv.Error):
        for cells in reader:
            if not is_blank(cells):
                yield _Row(above, cells, after_blank)
            above, after_blank = reader.line_num, is_blank(cells)


def _header_index(rows: Sequence[_Row], sparse: float = 0) -> int:
    """The first row, unless it is clearly a title or a note and a later one clearly names the columns.

    A column with values in no more than the share `sparse` of the rows may lack a name.
    """
    [(width, _)] = Counter(len(row.cells) for row in reversed(rows)).most_common(1)
    later = rows[len(rows) // 2 :]
    counts = Counter(column for row in later for column in row.filled)
    used = {column for column, count in counts.items() if count > sparse * len(later)}
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        above, below = rows[:index], rows[index + 1 :]
        # The first column may have no name, as in a file from pandas.
        words = row.cells[:1], [cell for cell in row.cells[1:] if not _YEAR.fullmatch(cell)]
        names_all = len(row.cells) == width > 1 and used - {0} <= row.filled and all(map(_are_names, words))
        if names_all and sum(len(other.cells) != width for other in below) <= len(below) / 10:
            is_set_apart = any(other.after_blank for other in rows[1 : index + 1])
            stands_out = bool(below) and not any(_are_names(other.cells) for other in below)
            if all(_is_note(note, width, is_set_apart, stands_out) for note in above):
                return index
    return 0


def _is_note(row: _Row, width: int, is_set_apart: bool, header_stands_out: bool) -> bool:
    first, filled = row.cells[0].strip(), len(row.filled)
    if first.startswith(("# ", "//")) and len(row.cells) != width:
        return True
    if len(row.cells) == 1:
        # Straight above the rows, one or two plain words are more likely the name of the only column.
        return is_set_apart or len(first.split()) > 2 or bool(re.search(r"[#:]|\s\d", first))
    if filled == 1:
        return True
    if is_set_apart and filled == 2:
        return width > 2 or not _are_names(row.cells)
    # A few group names above the columns' names, unless this is a header with some names missing.
    return header_stands_out and filled <= (width + 1) // 2 and len(row.cells) == width


def _are_names(cells: Sequence[str]) -> bool:
    names = [name for cell in cells if (name := cell.strip())]
    return all(len(name) <= 80 and re.search(r"[^\W\d]", name) and name[-1] not in "!:" for name in names)
