"""The Arrow type of each node, and how a parsed JSON value becomes a value of that type."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import islice
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_ARROW_DEPTH, MAX_ARROW_FIELDS
from batchgen.grammar.schema.arrow_names import constrain_numbers, decimal_pattern, named_type
from batchgen.grammar.schema.numbers import INT64, Numbers
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    SchemaNode,
    Shape,
    Text,
    children,
    reachable,
    to_json,
)
from batchgen.text.digits import SpelledFloat

Convert = Callable[[Any], Any]


@dataclass(frozen=True)
class ColumnType:
    """`convert` is None where Arrow takes the value as it is. It never sees None, and may raise."""

    type: pa.DataType
    convert: Convert | None = None

    def value(self, parsed: Any) -> Any:
        return parsed if parsed is None or self.convert is None else self.convert(parsed)


def _timestamp(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def _time(text: str) -> time:
    return _timestamp(f"2000-01-02T{text}").time()


_AS_TEXT = {None, "json", "string", "large_string"}
_JSON = ColumnType(pa.string(), to_json)
_FLOAT = ColumnType(pa.float64(), float)
_PLAIN = {
    "string": ColumnType(pa.string()),
    "boolean": ColumnType(pa.bool_()),
    "integer": ColumnType(pa.int64()),
}
_FORMATS = {
    "date": ColumnType(pa.date32(), date.fromisoformat),
    "time": ColumnType(pa.time64("us"), _time),
    "date-time": ColumnType(pa.timestamp("us", "UTC"), _timestamp),
}


class Columns:
    """One column for each top-level property, or a single `result`."""

    def __init__(self, root: SchemaNode) -> None:
        self.has_decimals = False
        self._recursive = _on_cycles(root)
        self._count = 0
        self._typed: set[SchemaNode] = set()
        members = None if root.arrow else self._members([root])
        self.is_record = members is not None
        named = {name: self._column(nodes, 1) for name, nodes in (members or {"result": [root]}).items()}
        self._columns = named
        self.fields = tuple(pa.field(name, column.type) for name, column in named.items())
        ignored = (
            n for n in reachable(root) if n not in self._typed and {n.arrow, *n.branch_arrows} - _AS_TEXT
        )
        self.warnings = tuple(
            f"schema: `x-arrow` at {node.pointer} limits the values, but does not set a column's type: "
            "it is inside a JSON column, or in a union with values that it cannot hold"
            for node in islice(ignored, 1)
        )

    def parse(self, text: str) -> Any:
        return json.loads(text, parse_float=SpelledFloat) if self.has_decimals else json.loads(text)

    def check(self, value: Any) -> None:
        """Raises ValueError or ArithmeticError for a value that its column cannot hold."""
        for name, column in self._columns.items():
            if column.convert and value is not None:
                column.value(value.get(name) if self.is_record else value)

    def arrays(self, texts: Sequence[str | None]) -> list[pa.Array]:
        rows = self.parse("[" + ",".join("null" if text is None else text for text in texts) + "]")
        arrays = []
        for name, column in self._columns.items():
            values = [row.get(name) if row else None for row in rows] if self.is_record else rows
            arrays.append(
                pa.array(list(map(column.value, values)) if column.convert else values, column.type)
            )
        return arrays

    def _members(self, nodes: Sequence[SchemaNode]) -> dict[str, list[SchemaNode]] | None:
        """The properties, when the nodes' values are all one kind of object with only listed keys."""
        members: dict[str, list[SchemaNode]] = {}
        for node in nodes:
            shapes = _not_null(node)
            if len(shapes) > 1 and not node.is_record:
                return None
            for shape in shapes:
                if not isinstance(shape, Object) or shape.extras:
                    return None
                for each in shape.properties:
                    members.setdefault(each.name, []).append(each.node)
        return members or None

    def _column(self, nodes: Sequence[SchemaNode], depth: int) -> ColumnType:
        nodes = list(dict.fromkeys(nodes))
        self._count += 1
        if self._count > MAX_ARROW_FIELDS:
            raise JobError(
                f"schema: near {nodes[0].pointer}, the columns pass the limit of {MAX_ARROW_FIELDS:,} "
                "nested fields. Add `x-arrow: json` to a large property, or use fewer `$ref`"
            )
        shapes = [shape for node in nodes for shape in _not_null(node)]
        kinds = {kind for shape in shapes for kind in _kinds(shape)}
        if column := self._named(nodes, shapes, kinds):
            self._typed.update(nodes)
            self.has_decimals |= pa.types.is_decimal(column.type)
            return column
        if kinds <= {"string", *_FORMATS}:
            return _FORMATS.get(kinds.pop(), _PLAIN["string"]) if len(kinds) == 1 else _PLAIN["string"]
        if kinds in ({"boolean"}, {"integer"}):
            return _PLAIN[kinds.pop()]
        if kinds <= {"integer", "number"}:
            return _FLOAT
        if depth > MAX_ARROW_DEPTH or self._recursive.intersection(nodes):
            return _JSON
        if kinds == {"array"}:
            return self._list([shape for shape in shapes if isinstance(shape, Array)], depth)
        if kinds == {"object"} and (members := self._members(nodes)):
            return _struct({name: self._column(inner, depth + 1) for name, inner in members.items()})
        return _JSON

    def _list(self, shapes: Sequence[Array], depth: int) -> ColumnType:
        nodes = [node for shape in shapes for node in (*shape.first, shape.rest) if node]
        item = self._column(nodes, depth + 1) if nodes else _JSON
        if item is _JSON and (not nodes or any(shape.first for shape in shapes)):
            return _JSON
        return ColumnType(pa.list_(item.type), item.convert and (lambda items: list(map(item.value, items))))

    def _named(self, nodes: Sequence[SchemaNode], shapes: list[Shape], kinds: set[str]) -> ColumnType | None:
        """Of the types that `x-arrow` names here or in a union's branches, one that holds every value."""
        own = [node for node in nodes if node.arrow]
        branches = sorted((name for node in nodes for name in node.branch_arrows), key=_width, reverse=True)
        for name in dict.fromkeys([*(str(node.arrow) for node in own), *branches]):
            column = _column_of(name, kinds)
            if column and all(_holds(name, column, shape) for shape in shapes):
                return column
        if not own:
            return None
        column = _column_of(str(own[0].arrow), kinds)
        if column is None:
            value = f"a value of type {' or '.join(sorted(kinds))}"
        elif (value := next((text for shape in shapes for text in _misfits(column, shape)), "")) == "":
            return column  # `check` turns away what another variant of the object allows beyond it
        raise JobError(
            f"schema: `x-arrow` at {own[0].pointer} names {own[0].arrow}, which cannot hold {value:.80}. "
            "Change it, or the property's `type` or `enum`"
        )


def _width(name: str) -> int:
    arrow_type = named_type(name)
    return 0 if name in _AS_TEXT or arrow_type is None else arrow_type.bit_width


def _column_of(name: str, kinds: set[str]) -> ColumnType | None:
    arrow_type: pa.DataType = named_type(name)
    numeric = {"integer", "number"}
    if name == "json":
        return _JSON
    if pa.types.is_decimal(arrow_type) and kinds <= {*numeric, "string"}:
        return ColumnType(arrow_type, _fitting(arrow_type, lambda v: Decimal(getattr(v, "text", str(v)))))
    if pa.types.is_integer(arrow_type) and kinds <= {"integer"}:
        return ColumnType(arrow_type, _fitting(arrow_type, int))
    if pa.types.is_floating(arrow_type) and kinds <= numeric:
        return ColumnType(arrow_type, float)
    if name in ("string", "large_string"):
        return ColumnType(arrow_type, None if kinds <= {"string", *_FORMATS} else _JSON.convert)
    columns = (*_FORMATS.items(), ("boolean", _PLAIN["boolean"]))
    return next((column for kind, column in columns if column.type == arrow_type and kinds <= {kind}), None)


def _holds(name: str, column: ColumnType, shape: Shape) -> bool:
    if isinstance(shape, Numbers):
        return constrain_numbers(shape, name).lark() == shape.lark()
    if isinstance(shape, Text) and pa.types.is_decimal(column.type):
        return decimal_pattern(column.type) in shape.patterns
    return not any(_misfits(column, shape))


def _misfits(column: ColumnType, shape: Shape) -> Iterator[str]:
    """The grammar keeps to a type's range, but the values of an `enum` are as their author wrote them."""
    for text in shape.texts if isinstance(shape, Constants) and column.convert else ():
        try:
            value = column.value(json.loads(text, parse_float=SpelledFloat))
            stored = pa.scalar(value, column.type).as_py()
        except (ValueError, ArithmeticError):
            yield text
        else:
            if isinstance(stored, float) and not math.isclose(stored, value, rel_tol=1e-6):
                yield text


def _fitting(arrow_type: pa.DataType, convert: Convert) -> Convert:
    def checked(value: Any) -> Any:
        pa.scalar(converted := convert(value), arrow_type)
        return converted

    return checked


def _struct(members: dict[str, ColumnType]) -> ColumnType:
    def convert(value: dict[str, Any]) -> dict[str, Any]:
        return {name: column.value(value.get(name)) for name, column in members.items()}

    arrow_type = pa.struct([(name, column.type) for name, column in members.items()])
    return ColumnType(arrow_type, convert if any(column.convert for column in members.values()) else None)


def _not_null(node: SchemaNode) -> list[Shape]:
    return [shape for shape in node.shapes if shape != Constants(("null",))]


def _kinds(shape: Shape) -> set[str]:
    if isinstance(shape, Constants):
        return {_kind_of(json.loads(text)) for text in shape.texts if text != "null"}
    if isinstance(shape, Text):
        return {shape.format if shape.format in _FORMATS else "string"}
    if isinstance(shape, Numbers):
        return {"integer" if shape.integer else "number"}
    return {"array" if isinstance(shape, Array) else "object"}


def _kind_of(value: Any) -> str:
    if type(value) is int:
        return "integer" if INT64[0] <= value <= INT64[1] else "huge integer"
    return {str: "string", bool: "boolean", float: "number"}.get(type(value), "listed array or object")


def _on_cycles(root: SchemaNode) -> set[SchemaNode]:
    """The nodes that can contain themselves, by Kosaraju's two passes."""
    edges = {node: list(dict.fromkeys(children(node))) for node in reachable(root)}
    finished, seen, stack = [], {root}, [(root, iter(edges[root]))]
    while stack:
        if (child := next(stack[-1][1], None)) is None:
            finished.append(stack.pop()[0])
        elif child not in seen:
            seen.add(child)
            stack.append((child, iter(edges[child])))
    parents: dict[SchemaNode, list[SchemaNode]] = {node: [] for node in edges}
    for node, targets in edges.items():
        for target in targets:
            parents[target].append(node)
    recursive: set[SchemaNode] = set()
    for node in reversed(finished):
        if node not in seen:
            continue
        seen.remove(node)
        component = [node]
        for member in component:
            component += (found := [parent for parent in parents[member] if parent in seen])
            seen.difference_update(found)
        if len(component) > 1 or node in edges[node]:
            recursive.update(component)
    return recursive
