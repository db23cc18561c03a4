"""Makes the quotes exact in an answer that was closed without the model, or written without the mask."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from batchgen.grammar.json_answers.quotes.source import QuotedCell
from batchgen.grammar.json_answers.quotes.spans import occurrences, parts, quote_among
from batchgen.grammar.json_answers.quotes.words import is_edge
from batchgen.grammar.schema.shapes import Shape, shape_admits


class NothingToQuote(Exception):
    """The schema needs a quote that the cell does not have."""


def respaced(shapes: Sequence[Shape], value: Any, cells: Mapping[str, str]) -> Any:
    """A quote that differs from its cell only in white space, as at a line break, takes the cell's."""
    if isinstance(value, str) and (shape := quote_among(shapes)):
        cell = cells[str(shape.quote)]
        if not value.strip() or any(occurrences(cell, value.strip(), whole=True)):
            return value.strip()
        places = [found.span() for found in re.finditer(r"\s+".join(map(re.escape, value.split())), cell)]
        places.sort(key=lambda place: not all(is_edge(cell, at) for at in place))
        return cell[slice(*places[0])] if places else value
    if not isinstance(value, list | dict):
        return value
    changed: Any = value.copy()
    for step, inner, part in parts(shapes, value):
        changed[step] = respaced(inner, part, cells)
    return changed


def mended(shapes: Sequence[Shape], value: Any, cells: Mapping[str, str]) -> Any:
    """A quote that was begun ends with a word. Any other gives way to null, or is left out.

    Where the schema allows neither, the cell's first words fill its place.
    """
    try:
        return _mended(shapes, value, cells, may_fill=False)
    except NothingToQuote:
        return _mended(shapes, value, cells, may_fill=True)


def _mended(shapes: Sequence[Shape], value: Any, cells: Mapping[str, str], *, may_fill: bool) -> Any:
    if isinstance(value, str) and (shape := quote_among(shapes)):
        cell = cells[str(shape.quote)]
        if value == value.strip() and any(occurrences(cell, value, whole=True)):
            return value
        source = QuotedCell(cell)
        if value and (begun := source.nearest(shape.strings, value)):
            return begun
        if _admit(shapes, None):
            return None
        if may_fill and (first := source.nearest(shape.strings, "")):
            return first
        raise NothingToQuote
    if not isinstance(value, list | dict):
        return value
    kept = value.copy()
    for step, inner, part in reversed(list(parts(shapes, value))):
        place: Any = step
        try:
            kept[place] = _mended(inner, part, cells, may_fill=False)
        except NothingToQuote:
            without = kept.copy()
            del without[place]
            if _admit(shapes, without):
                kept = without
            elif may_fill:
                kept[place] = _mended(inner, part, cells, may_fill=True)
            else:
                raise
    return kept


def _admit(shapes: Sequence[Shape], value: Any) -> bool:
    return any(shape_admits(shape, value) for shape in shapes)
