"""The `_spans` column: where each of an answer's quotes is in its row."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from batchgen.grammar import AnswerFormat
from batchgen.grammar.schema.sites import pointer_to
from batchgen.io.columns import match_name
from batchgen.questions.checks import Row
from batchgen.questions.drawn import quotable

_SPAN = pa.struct(
    [("path", pa.string()), ("column", pa.string()), ("start", pa.int64()), ("end", pa.int64())]
)
SPANS = pa.field("_spans", pa.list_(_SPAN))


def spans_of(answer_format: AnswerFormat, texts: Sequence[str | None], rows: Sequence[Row]) -> pa.Array:
    """`rows` has the quoted cells for each answer. A row with no answer has NULL."""
    names = list(rows[0]) if rows else []
    columns = {name: match_name(names, name) or name for name in answer_format.quoted}

    def spans(text: str, row: Row) -> list[dict[str, Any]]:
        cells = {name: quotable(row[column]) for name, column in columns.items()}
        return [
            span._asdict() | {"column": columns[span.column]} for span in answer_format.spans(text, cells)
        ]

    pairs = zip(texts, rows, strict=True)
    return pa.array([None if text is None else spans(text, row) for text, row in pairs], SPANS.type)


def joined_spans(by_question: Sequence[tuple[str, pa.Array]]) -> pa.Array:
    """Those of all the `questions`, each path starting with its question's name."""
    names = [pointer_to([name]) for name, _ in by_question]
    return pa.array(
        [
            [
                span | {"path": name + span["path"]}
                for name, own in zip(names, row, strict=True)
                for span in own or ()
            ]
            if any(own is not None for own in row)
            else None
            for row in zip(*(spans.to_pylist() for _, spans in by_question), strict=True)
        ],
        SPANS.type,
    )
