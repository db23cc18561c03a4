"""A table with a row for each piece of another's rows."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from batchgen.io.batches import Spool, SpoolWriter, bounded
from batchgen.io.sources.source import Source
from batchgen.prompts.cells import rows_of
from batchgen.splitting.cutting import Bounds
from batchgen.splitting.splitter import Piece, Splitter

NUMBERING = (pa.field("_piece", pa.int64()), pa.field("_piece_start", pa.int64()))
_BOUNDS = pa.schema([("bounds", pa.list_(pa.list_(pa.int64())))])
_BATCH_PIECES = 256


class PieceSource:
    """The first whole reading finds the cuts, and later ones take them from a spill file."""

    def __init__(self, source: Source, splitter: Splitter, scratch: Path) -> None:
        self.splitter = splitter
        self.schema = pa.schema([*source.schema, *NUMBERING])
        self.input_rows = 0  # known after the first whole reading
        self._source = source
        self._scratch = scratch
        self._bounds: Spool | None = None

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        field = self._source.schema.field(self.splitter.column)
        others = [name for name in columns if name in self._source.schema.names and name != field.name]
        pieces = (
            (cells, number, piece) for cells, own in self._rows(others) for number, piece in enumerate(own)
        )
        while some := list(islice(pieces, _BATCH_PIECES)):
            repeated, numbers, found = zip(*some, strict=True)
            arrays = {name: pa.concat_arrays([cells[name] for cells in repeated]) for name in others}
            arrays[field.name] = pa.array([piece.row[field.name] for piece in found], field.type)
            for own, values in zip(NUMBERING, (numbers, [piece.start for piece in found]), strict=True):
                arrays.setdefault(own.name, pa.array(values, own.type))
            yield from bounded([pa.record_batch(arrays).select(columns)])

    def by_row(self) -> Iterator[list[Piece]]:
        """Each input row's pieces, with the cells that the prompts use."""
        return (pieces for _, pieces in self._rows([]))

    def _rows(self, others: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, list[Piece]]]:
        """Each input row's `others`, and its pieces."""
        splitter, known = self.splitter, self._known()
        writer = None if self._bounds else SpoolWriter(self._scratch, _BOUNDS)
        try:
            count = 0
            for batch in self._source.batches(list(dict.fromkeys([*splitter.columns, *others]))):
                found, kept = list[list[Bounds]](), batch.select(others)
                for number, row in enumerate(rows_of(batch.select(splitter.columns))):
                    found.append(splitter.bounds(row) if writer else next(known))
                    yield kept.slice(number, 1), splitter.pieces(row, found[-1])
                count += batch.num_rows
                if writer:
                    writer.write(pa.record_batch([found], schema=_BOUNDS))
            if writer:
                self._bounds, self.input_rows, writer = writer.finish(), count, None
        finally:
            if writer:
                writer.discard()

    def _known(self) -> Iterator[list[Bounds]]:
        for batch in self._bounds.batches() if self._bounds else ():
            yield from batch["bounds"].to_pylist()
