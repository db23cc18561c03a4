"""Turns the answers of a row's pieces into the row's own, ahead of assembly."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from batchgen.grammar import AnswerFormat
from batchgen.grammar.answer import ADJUSTED
from batchgen.io.batches import Cursor
from batchgen.pipeline.answer_columns import STATUSES
from batchgen.pipeline.spans import SPANS, spans_of
from batchgen.splitting.merging import Entry, merge_values
from batchgen.splitting.splitter import Piece

_BATCH_SLOTS = 1024


class PieceAnswers:
    """Its entries carry their `_spans`, since a quote is placed in the piece that it was drawn from."""

    def __init__(self, formats: Sequence[AnswerFormat], column: str, *, merge: bool) -> None:
        """`formats` has one for each of a piece's slots, and `column` is the one that was cut."""
        self._formats, self._column, self._merge = formats, column, merge

    def batches(
        self, rows: Iterable[Sequence[Piece]], answers: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        cursor, step, held, schema = Cursor(answers), len(self._formats), list[Entry](), pa.schema([])
        for pieces in rows:
            taken = pa.concat_batches(list(cursor.take(len(pieces) * step)))
            entries, schema = taken.to_pylist(), taken.schema.append(SPANS)
            for number, form in enumerate(self._formats):
                self._place(form, entries[number::step], pieces)
            if self._merge and len(pieces) > 1:
                entries = [_merged(form, entries[n::step], pieces) for n, form in enumerate(self._formats)]
            held += entries
            if len(held) >= _BATCH_SLOTS:
                yield pa.RecordBatch.from_pylist(held, schema)
                held = []
        if held:
            yield pa.RecordBatch.from_pylist(held, schema)
        if cursor.has_more():  # reading to the end also removes the spill files
            raise RuntimeError("there are more answers than pieces")

    def _place(self, form: AnswerFormat, entries: Sequence[Entry], pieces: Sequence[Piece]) -> None:
        if not form.quoted:
            return
        found = spans_of(form, [entry["text"] for entry in entries], [piece.row for piece in pieces])
        for entry, spans, piece in zip(entries, found.to_pylist(), pieces, strict=True):
            for span in spans or ():
                if span["column"] == self._column:
                    span.update(start=span["start"] + piece.start, end=span["end"] + piece.start)
            entry[SPANS.name] = spans


def _merged(form: AnswerFormat, entries: Sequence[Entry], pieces: Sequence[Piece]) -> Entry:
    """It has the worst status of the pieces. One that was skipped had nothing to ask about."""
    asked = [entry for entry in entries if entry["status"] != "skipped"]
    if not asked:
        return entries[0]
    worst = max(asked, key=_gravity)
    merged: dict[str, Any] = worst | {"new": any(entry.get("new") for entry in asked)}
    merged["thinking"] = "\n\n".join(filter(None, (entry["thinking"] for entry in asked))) or None
    if worst["status"] != "ok":
        number, alike = entries.index(worst), sum(entry["status"] == worst["status"] for entry in asked)
        place = f"characters {pieces[number].start:,} to {pieces[number].end:,}"
        more = f"; and {alike - 1:,} more" * (alike > 1)
        merged["error"] = f"{worst['error']} (in piece {number + 1} of {len(pieces)}, {place}{more})"
    failed: dict[str, Any] = {"status": "error", "text": None, "filled": [], "confidence": None}
    failed[SPANS.name] = None
    if worst["status"] == "error":
        return merged | failed
    merged |= merge_values(form, asked, SPANS.name)
    if problem := form.problem(merged["text"]) or form.objection(merged["text"]):
        advice = "Loosen the schema, or set `split.merge: false`"
        reason = f"merged from {len(pieces)} pieces, {problem}. {advice}"
        return merged | failed | {"error": reason, "only_cut": False}
    return merged


def _gravity(entry: Entry) -> tuple[int, bool]:
    """Of two `truncated` pieces, the graver is one that counts against `max_error_rate`."""
    excused = entry.get("only_cut") or (entry["error"] or "").startswith(ADJUSTED)
    return STATUSES.index(entry["status"]), not excused
