"""The first rows that have quotes, with each marked in its text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

from batchgen.io.columns import match_name
from batchgen.prompts.cells import read_column
from batchgen.quality.report.rows import LONGEST_CELL, ROWS, row_name
from batchgen.quality.tables import Output
from batchgen.questions.drawn import quotable

MOST_MARKS = 20  # in one cell
_CONTEXT = 80  # characters on either side of a quote

Span = Mapping[str, Any]


class Stretch(NamedTuple):
    text: str
    paths: Sequence[str]  # of the quotes that it is part of
    ending: Sequence[str]  # those of them that end with it


@dataclass(frozen=True)
class Marked:
    row: str
    column: str
    stretches: Sequence[Stretch] | None  # None when the output lacks the column
    more: int  # quotes that are not shown


def marked_quotes(output: Output) -> list[Marked] | None:
    """None for a job without quotes."""
    if "_spans" not in output.columns or "_spans" in output.input_columns:
        return None
    spans = dict(islice(_with_spans(output), ROWS))
    kept = {span["column"]: output.kept(span["column"]) for own in spans.values() for span in own}
    marked, split = [], output.work.job.split
    start = ["_piece_start"] if split and not split.merge and "_piece_start" in output.columns else []
    for number, cells in output.rows(
        list(spans), [*filter(None, kept.values()), *start, output.key or "_status"]
    ).items():
        for column, name in kept.items():
            if own := [span for span in spans[number] if span["column"] == column]:
                if split and start and match_name([column], split.column):  # the cell is one piece
                    by = int(cells[start[0]])
                    own = [{**span, "start": span["start"] - by, "end": span["end"] - by} for span in own]
                stretches = list(_stretches(quotable(cells[name]), own[:MOST_MARKS])) if name else None
                more = max(0, len(own) - MOST_MARKS)
                marked.append(Marked(row_name(output, number, cells), column, stretches, more))
    return marked


def _with_spans(output: Output) -> Iterator[tuple[int, list[Span]]]:
    cells = (cell for batch in output.source.batches(["_spans"]) for cell in read_column(batch["_spans"]))
    for number, cell in enumerate(cells):
        if spans := json.loads(cell or "[]") if isinstance(cell, str) else cell:
            yield number, spans


def _stretches(cell: str, spans: Sequence[Span]) -> Iterator[Stretch]:
    """Quotes may overlap, so the cell is cut at every start and end. A long stretch loses its middle."""
    edges = sorted({0, len(cell), *(span[edge] for span in spans for edge in ("start", "end"))})
    for start, end in pairwise(edges):
        inside = [span for span in spans if span["start"] <= start < span["end"]]
        keep = LONGEST_CELL // 2 if inside else _CONTEXT
        head, tail = keep * bool(inside or start > 0), keep * bool(inside or end < len(cell))
        text = cell[start:end]
        if len(text) > head + tail + len(" … "):
            text = f"{text[:head]} … {text[len(text) - tail :]}"
        yield Stretch(text, [s["path"] for s in inside], [s["path"] for s in inside if s["end"] == end])
