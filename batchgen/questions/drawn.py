"""The cells from which a row's answer is drawn: those that it quotes, or the one that lists its choices."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from batchgen.grammar import AnswerFormat
from batchgen.grammar.answer import Cells
from batchgen.grammar.json_answers.quotes.words import whole_words
from batchgen.grammar.text_formats import describe_choices
from batchgen.prompts.cells import to_text
from batchgen.prompts.template import find_column
from batchgen.questions.checks import Row


@dataclass(frozen=True)
class Drawn:
    format: AnswerFormat
    columns: Mapping[str, str]  # the table's name for each that the format names

    @classmethod
    def of(cls, answer_format: AnswerFormat, table: pa.Schema) -> "Drawn | None":
        columns = {name: find_column(table, name) for name in answer_format.drawn}
        return cls(answer_format, columns) if columns else None

    @property
    def listed(self) -> str | None:
        """The column of choices."""
        return None if self.format.listed is None else self.columns[self.format.listed]

    def cells(self, row: Row) -> Cells:
        """Raises ValueError for choices that are no list."""
        if self.format.listed is not None and self.listed is not None:
            return {self.format.listed: _labels(row[self.listed], self.listed)}
        return {name: quotable(row[column]) for name, column in self.columns.items()}

    def describe(self, row: Row) -> str:
        """The row's choices, as the model is told of them."""
        return describe_choices(_labels(row[self.listed], self.listed)) if self.listed else ""

    def lacking(self, row: Row) -> str | None:
        """Why the row can have no answer."""
        cells = self.cells(row)
        if self.listed:
            return None if any(cells.values()) else f"`{self.listed}` lists no choices"
        blank = [self.columns[name] for name, cell in cells.items() if not cell or cell.isspace()]
        if blank and not self.format.mend(self.format.shortest[0], cells):
            return f"`{blank[0]}` has nothing to quote"
        return None

    def problem(self, text: str, row: Row) -> str | None:
        """Why an example or a label does not suit its row. A person may quote part of a word."""
        try:
            return self.format.row_problem(text, self.cells(row), whole_words=False)
        except ValueError as error:
            return str(error)

    def shortened(self, row: Row, cut: Row) -> Row:
        """The row with the cells in `cut`, less any word to quote that they cut in two."""
        changed = dict(cut)
        for column in changed.keys() & self.columns.values():
            if isinstance(row[column], str):
                changed[column] = whole_words(row[column], len(changed[column]))
        return {**row, **changed}


def quotable(cell: object) -> str:
    """The text that a quote's offsets count in."""
    return cell if isinstance(cell, str) else to_text(cell)


def _labels(cell: object, column: str) -> list[str]:
    """A CSV file has a list as JSON."""
    if cell is None or cell == "":
        return []
    items = cell
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            items = json.loads(cell)
    if not isinstance(items, list | tuple):
        raise ValueError(f'`{column}` should be a list of choices, such as ["a", "b"], not {cell!r:.60}')
    return list(dict.fromkeys(filter(None, map(to_text, items))))
