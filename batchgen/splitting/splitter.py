"""Cuts a row into pieces that suit all of a job's questions."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from batchgen.job.spec import Job
from batchgen.prompts.template import find_column
from batchgen.questions.checks import Row
from batchgen.questions.prompter import Prompter
from batchgen.splitting.cutting import Bounds, cut

_LEAST_PIECE = 100  # characters; a row whose other cells leave less room is not helped by cutting


class Piece(NamedTuple):
    row: Row  # with the piece in place of the cell
    start: int
    end: int


class Splitter:
    def __init__(self, job: Job, prompters: Sequence[Prompter], table: pa.Schema) -> None:
        assert job.split is not None
        self._spec, self._prompters = job.split, prompters
        with job.blame("split"):
            self.column = find_column(table, job.split.column)
        self.columns = list(dict.fromkeys(name for each in prompters for name in each.columns))
        if not any(self.column in each.wording.printed for each in prompters):
            raise job.error(
                ("split",), f"no prompt uses `{self.column}`. Name the long column of the prompt."
            )
        kind = table.field(self.column).type
        values = kind.value_type if pa.types.is_dictionary(kind) else kind
        if values not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            raise job.error(("split",), f"`{self.column}` holds {kind}. Name a column of text.")

    def bounds(self, row: Row) -> list[Bounds]:
        """At least one. A row that cannot be cut to fit stays whole, and fails as it would otherwise."""
        cell, tokens, overlap = row[self.column], self._spec.tokens, self._spec.overlap
        if not isinstance(cell, str):
            return [(0, 0)]

        def in_context(text: str) -> bool:
            return all(each.fits({**row, self.column: text}) for each in self._prompters)

        def fits(text: str) -> bool:
            return (tokens is None or self._within(text, tokens)) and in_context(text)

        if not in_context(cell[:_LEAST_PIECE]):
            return [(0, len(cell))]
        return list(cut(cell, fits, (lambda text: self._within(text, overlap)) if overlap else None))

    def pieces(self, row: Row, bounds: Sequence[Bounds] | None = None) -> list[Piece]:
        cell = row[self.column]
        return [
            Piece({**row, self.column: cell[start:end]} if isinstance(cell, str) else row, start, end)
            for start, end in bounds or self.bounds(row)
        ]

    def _within(self, text: str, tokens: int) -> bool:
        tokenizer = self._prompters[0].question.model.tokenizer
        if len(text) > tokens * tokenizer.longest_token:
            return False
        return len(tokenizer.encode([tokenizer.shield(text)])[0]) <= tokens
