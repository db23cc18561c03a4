"""Finds the column that holds each field's right answers, and reads its cells."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from batchgen.gold.fields import AnswerField
from batchgen.gold.printed import as_record
from batchgen.gold.values import is_blank
from batchgen.io.columns import match_name


class Blank(Enum):
    """A cell with nothing in it. Whether that means null or no gold depends on the rest of its row."""

    BLANK = "blank"


BLANK = Blank.BLANK


@dataclass(frozen=True)
class GoldColumn:
    field: AnswerField
    name: str
    of_question: bool = False  # it may hold a record of the question's fields, as batchgen's output does
    is_shared: bool = False  # with the question's other fields, and so it must

    def read(self, cell: object) -> Any:
        """The JSON value that an answer would hold, or BLANK. Raises ValueError with the reason."""
        own = self.own_cell(cell)
        value = self.field.reader(own)
        return BLANK if value is None and is_blank(own) else value

    def own_cell(self, cell: object) -> object:
        """The field's part of a cell. Raises ValueError."""
        if not self.of_question or is_blank(cell):
            return cell
        if self.is_shared:
            record = as_record(cell)
            return record.get(match_name(list(record), self.field.own_name) or self.field.own_name)
        with suppress(ValueError):
            record = as_record(cell)
            if key := match_name(list(record), self.field.own_name):
                return record[key]
        return cell


def gold_columns(
    fields: Sequence[AnswerField], names: Sequence[str], prefix: str = "gold_", *, bare: bool = False
) -> dict[AnswerField, GoldColumn | None]:
    """Among the columns with these `names`. With `bare`, one without the prefix will do as well."""
    return {field: _find(field, fields, names, prefix, bare) for field in fields}


def _find(
    field: AnswerField, fields: Sequence[AnswerField], names: Sequence[str], prefix: str, bare: bool
) -> GoldColumn | None:
    question, own = field.question, field.own_name
    is_shared = sum(each.question == question for each in fields) > 1
    # Each name that it may go by, the likeliest first, and whether that is its question's.
    called = [(field.name, False), (f"{question}.{own}" if question else own, False)]
    whole = [(name, True) for name in (field.path[0], question)] if question else []
    alone = [(own, False)] * (sum(each.own_name == own for each in fields) == 1)
    called += alone + whole if is_shared else whole + alone
    spellings = [(prefix + name, of_question) for name, of_question in called]
    if bare:  # the name with the job's own `prefix` is that of the answers
        spellings += [each for each in called if each[0] in (own, question, f"{question}.{own}")]
    for spelling, of_question in spellings:
        if name := match_name(names, spelling):
            return GoldColumn(field, name, of_question, of_question and is_shared)
    # A lone `result` has no name to go by.
    stem = prefix.casefold().rstrip("_")
    marked = [
        n for n in names if stem and (n.casefold() == stem or n.casefold().startswith(prefix.casefold()))
    ]
    if len(fields) == len(marked) == 1 and own == "result":
        return GoldColumn(field, marked[0], question is not None)
    return None
