"""Rows of text cells as a table: the rules that CSV and spreadsheets share.

Every column is text unless the job's `types` says otherwise, so `007` stays `007`.
"""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.batches import BATCH_BYTES, BATCH_ROWS, Spool, spool
from batchgen.io.columns import distinct_names
from batchgen.io.sources.casts import parse_types, retyped, typed_batch
from batchgen.io.specs import InputSpec

log = logging.getLogger(__name__)

TITLE_PASSED = "%s was taken as the header. If it is not, set `skip`."

_UNIT = re.compile(r"[$€£¥%]|[(\[]\D{1,8}[)\]]")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# A sentence, in a script with or without spaces, or a number that is not a year.
_UNLIKE_A_NAME = re.compile(r"(\S+ ){4}.*|.{80,}|.*[。！].*|(?!(19|20)\d\d$)-?\d+(\.\d+)?")

Row = tuple[int, list[str]]
"""The line where a row starts, and its cells."""


@dataclass(frozen=True)
class CellRows:
    spec: InputSpec
    where: Callable[[int], str]
    """Names a line, for messages."""
    advice: Callable[[int, bool], str] = lambda line, is_short: "Give `names` a name for each column."
    """What to do about a row with too few or too many cells."""

    def park(self, rows: Iterator[Row], scratch: Path, limit: int | None) -> Spool:
        """`rows` start at the header, if there is one, and none is blank."""
        first = next(rows, None)
        given = self._names(first)
        if first and not self.spec.header:
            rows = chain([first], rows)
        names = distinct_names([name or f"column_{number}" for number, name in enumerate(given, 1)])
        schema = pa.schema([(name, pa.string()) for name in names])
        # Spreadsheets add columns with no name and no values.
        empty = {name for name, written in zip(names, given, strict=True) if self.spec.header and not written}
        types = parse_types(self.spec.types)
        table = f"the header on line {first[0]}" if first and self.spec.header else "the table"
        rows = ((line, self._fitted(line, cells, len(names), table)) for line, cells in self._watched(rows))

        def batches() -> Iterator[pa.RecordBatch]:
            for lines, batch in self._batches(islice(rows, limit), schema):
                empty.difference_update([name for name in empty if batch[name].null_count < len(batch)])
                yield typed_batch(batch, types, self.where, lines)

        parked = spool(scratch, retyped(schema, types), batches())
        return replace(parked, schema=pa.schema(field for field in parked.schema if field.name not in empty))

    def _names(self, first: Row | None) -> list[str]:
        """Empty text stands for a column that has no name."""
        spec, (line, cells) = self.spec, first or (0, [])
        if not first or not spec.header:
            return list(spec.names or [""] * len(cells))
        if spec.names and len(spec.names) != len(cells):
            problem = f"the header has {len(cells)} fields, but `names` has {len(spec.names)}"
            raise JobError(f"{self.where(line)}: {problem}.")
        header = [" ".join(name.lstrip("\ufeff").split()) for name in cells]
        is_assumed = "header" not in spec.model_fields_set and spec.skip is None
        if is_assumed and (odd := next(filter(_UNLIKE_A_NAME.fullmatch, header), None)):
            log.warning(
                "%s was taken as the header, but %r looks like data. If the table has no header, set"
                " `header: false` and `names`; if this is it, set `header: true`.",
                *(self.where(line), odd[:60]),
            )
        return list(spec.names or header)

    def _watched(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Points out a spreadsheet's rows of units and totals, which only its author can tell from data."""
        message = "%s looks like a row of %s. It is read as data; if it is not, remove it."
        line, cells = 0, list[str]()
        for number, (line, cells) in enumerate(rows):
            if number == 0 and all(_UNIT.fullmatch(cell.strip()) for cell in cells if cell.strip()):
                log.warning(message, self.where(line), "units")
            yield line, cells
        if len(cells) > 1 and _TOTAL.fullmatch(next(filter(None, map(str.strip, cells)))):
            log.warning(message, self.where(line), "totals")

    def _fitted(self, line: int, cells: list[str], width: int, table: str) -> list[str]:
        if len(cells) == width:
            return cells
        if len(cells) > width and not "".join(cells[width:]).strip():
            return cells[:width]
        if len(cells) < width and self.spec.pad_rows:
            return cells + [""] * (width - len(cells))
        count, advice = f"{len(cells)} field{'s' * (len(cells) != 1)}", self.advice(line, len(cells) < width)
        raise JobError(f"{self.where(line)}: the row has {count}, but {table} has {width}. {advice}")

    def _batches(self, rows: Iterator[Row], schema: pa.Schema) -> Iterator[tuple[list[int], pa.RecordBatch]]:
        nulls = {"", *self.spec.null_values}
        while True:
            lines, held, size = [], [], 0
            for line, cells in islice(rows, BATCH_ROWS):
                lines.append(line)
                held.append(cells)
                if (size := size + sum(map(len, cells))) > BATCH_BYTES:
                    break
            if not held:
                return
            columns = [
                [None if cell in nulls else cell for cell in column] for column in zip(*held, strict=True)
            ]
            yield lines, pa.record_batch(columns, schema=schema)
