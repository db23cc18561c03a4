"""Finds an answer's quotes, and the place of each in its cell."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from batchgen.errors import JobError
from batchgen.grammar.answer import Span
from batchgen.grammar.json_answers.quotes.words import is_edge
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    SchemaNode,
    Shape,
    Text,
    reachable,
    shape_admits,
)
from batchgen.grammar.schema.sites import pointer_to

Path = tuple[str | int, ...]


class Quote(NamedTuple):
    path: Path
    column: str
    value: str


def quoted_columns(root: SchemaNode) -> tuple[str, ...]:
    """Raises JobError where nothing could tell a quote from another string."""
    nodes = reachable(root)
    objects = (shape for node in nodes for shape in node.shapes if isinstance(shape, Object))
    keys = {extra.names for shape in objects for extra in shape.extras}
    columns: dict[str, None] = {}
    for node in nodes:
        if any(isinstance(shape, Text) and shape.quote for shape in node.shapes):
            if node in keys:
                raise JobError("schema: `x-quote` is for values, not for `propertyNames`. Use a list")
            if (shape := quote_among(node.shapes)) is None:
                raise JobError(
                    f"schema: at {node.pointer}, a string with `x-quote` has another string as an "
                    "alternative. Use null for a missing quote, and one field for each column"
                )
            columns[str(shape.quote)] = None
    return tuple(columns)


def quote_among(shapes: Iterable[Shape]) -> Text | None:
    """The shape of a string here, if every string that these allow is a quote from one column."""
    found = None
    for shape in shapes:
        if isinstance(shape, Constants) and any(text.startswith('"') for text in shape.texts):
            return None
        if isinstance(shape, Text):
            if not shape.quote or (found and found.quote != shape.quote):
                return None
            found = found or shape
    return found


def parts(shapes: Sequence[Shape], value: Any) -> Iterator[tuple[str | int, list[Shape], Any]]:
    """The items or members of a value, each with its place and the shapes that it may have."""
    if not isinstance(value, list | dict):
        return
    own = [s for s in shapes if isinstance(s, Array if isinstance(value, list) else Object)]
    if len(own) > 1:  # a label may have only some of a record's fields, and then no variant admits it
        own = [shape for shape in own if shape_admits(shape, value)] or own
    for step, part in enumerate(value) if isinstance(value, list) else value.items():
        nodes = dict.fromkeys(
            shape.item(int(step)) if isinstance(shape, Array) else shape.member(str(step))
            for shape in own
            if isinstance(shape, Array | Object)
        )
        yield step, [shape for node in nodes if node for shape in node.shapes], part


def find_spans(root: SchemaNode, text: str, cells: Mapping[str, str]) -> list[Span]:
    """In the answer's order. A quote that is not in its cell has none.

    A quote takes its first place. In a list it takes the first after the item before it, or else the first
    that no item has. Whole words are preferred to parts of them.
    """
    spans = []
    taken: dict[tuple[str, Path], list[tuple[int, int]]] = {}  # by field, whatever the item
    for path, column, value in _quotes(root.shapes, json.loads(text), ()):
        cell = cells[column]
        earlier = taken.setdefault((column, tuple(s if isinstance(s, str) else 0 for s in path)), [])
        after = earlier[-1][1] if earlier else 0
        for whole in (True, False):
            places = (
                next(occurrences(cell, value, after, whole=whole), None),
                next((p for p in occurrences(cell, value, whole=whole) if p not in earlier), None),
                next(occurrences(cell, value, whole=whole), None),
            )
            if place := next(filter(None, places), None):
                earlier.append(place)
                spans.append(Span(pointer_to(path), column, *place))
                break
    return spans


def misquote(root: SchemaNode, text: str, cells: Mapping[str, str], *, whole: bool) -> str | None:
    """What is wrong with the first quote that is not in its cell. `whole` asks for whole words."""
    for path, column, value in _quotes(root.shapes, json.loads(text), ()):
        if not any(occurrences(cells[column], value, whole=whole)):
            quote = f"the quote {value!r:.80}" + (f" at {pointer_to(path)}" if path else "")
            if not value.strip():
                return f"{quote} is empty"
            if value in cells[column]:
                return f"{quote} starts or ends inside a word of `{column}`"
            return f"{quote} is not in `{column}`, letter for letter"
    return None


def occurrences(cell: str, value: str, start: int = 0, *, whole: bool) -> Iterator[tuple[int, int]]:
    while value.strip() and (at := cell.find(value, start)) >= 0:
        if not whole or (is_edge(cell, at) and is_edge(cell, at + len(value))):
            yield at, at + len(value)
        start = at + 1


def _quotes(shapes: Sequence[Shape], value: Any, path: Path) -> Iterator[Quote]:
    if isinstance(value, str) and (shape := quote_among(shapes)):
        yield Quote(path, str(shape.quote), value)
    for step, inner, part in parts(shapes, value):
        yield from _quotes(inner, part, (*path, step))
