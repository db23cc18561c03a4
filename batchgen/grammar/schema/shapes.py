"""A schema with its references and combinators worked out: what the grammar, closing and columns share."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.strings import Strings


@dataclass(eq=False)
class SchemaNode:
    """The values allowed at one place: those of any of its shapes. Nodes may form cycles."""

    pointer: str
    shapes: tuple["Shape", ...] = ()
    description: str = ""
    meanings: dict[str, str] = field(default_factory=dict)  # of constants that are described one by one
    arrow: str | None = None  # the value of `x-arrow`
    branch_arrows: tuple[str, ...] = ()  # those in only some branches of a union
    is_record: bool = False  # lists properties outside any union, so its shapes are variants of one object
    shortest: str | None = None  # as JSON; None when no value is allowed
    conflict: str = field(default="", repr=False)  # why, in that case


@dataclass(frozen=True)
class Constants:
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Text:
    strings: Strings
    format: str | None = None
    patterns: tuple[str, ...] = ()  # as their author wrote them
    bounds: tuple[str, ...] = ()  # of a date or time, in words
    quote: str | None = None  # the column that `x-quote` names


@dataclass(frozen=True)
class Array:
    first: tuple[SchemaNode, ...]
    rest: SchemaNode | None
    min_items: int
    max_items: int | None
    unique: bool

    def item(self, index: int) -> SchemaNode | None:
        if self.max_items is not None and index >= self.max_items:
            return None
        return self.first[index] if index < len(self.first) else self.rest

    @cached_property
    def unique_labels(self) -> tuple[str, ...] | None:
        """What the items are chosen from, when that is a list and none may be repeated."""
        return constants(self.rest) if self.unique and self.rest else None


@dataclass(frozen=True)
class Property:
    name: str
    node: SchemaNode
    required: bool


@dataclass(frozen=True)
class Extra:
    """Members with names of the model's choosing. They come after the listed ones."""

    names: SchemaNode
    node: SchemaNode


@dataclass(frozen=True)
class Object:
    properties: tuple[Property, ...]
    extras: tuple[Extra, ...]
    min_properties: int
    max_properties: int | None

    @cached_property
    def _listed(self) -> dict[str, SchemaNode]:
        return {each.name: each.node for each in self.properties}

    def member(self, name: str) -> SchemaNode | None:
        listed = self._listed.get(name)
        return listed or next((extra.node for extra in self.extras if admits(extra.names, name)), None)


Shape = Constants | Text | Numbers | Array | Object


def to_json(value: object) -> str:
    """The one spelling that examples and the grammar share."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def children(node: SchemaNode) -> Iterator[SchemaNode]:
    for shape in node.shapes:
        if isinstance(shape, Array):
            yield from shape.first
            yield from [shape.rest] if shape.rest else []
        elif isinstance(shape, Object):
            yield from (each.node for each in shape.properties)
            yield from (child for extra in shape.extras for child in (extra.names, extra.node))


def reachable(root: SchemaNode) -> list[SchemaNode]:
    nodes, seen = [root], {root}
    for node in nodes:
        for child in children(node):
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def constants(node: SchemaNode) -> tuple[str, ...] | None:
    """The node's values as JSON, when they are listed or are a few integers."""
    texts: list[str] = []
    for shape in node.shapes:
        if isinstance(shape, Constants):
            texts += shape.texts
        elif isinstance(shape, Numbers) and (members := shape.few_integers()) is not None:
            texts += map(str, members)
        else:
            return None
    return tuple(dict.fromkeys(texts))


Verdicts = dict[tuple[SchemaNode, int], bool]


def admits(node: SchemaNode | None, value: Any, known: Verdicts | None = None) -> bool:
    """`known` holds the parts already judged, or a recursive union would take exponential time."""
    if node is None:
        return False
    known = {} if known is None else known
    if (key := (node, id(value))) not in known:
        known[key] = any(shape_admits(shape, value, known) for shape in node.shapes)
    return known[key]


def shape_admits(shape: Shape, value: Any, known: Verdicts | None = None) -> bool:
    if isinstance(shape, Constants):
        return to_json(value) in shape.texts
    if isinstance(shape, Text):
        return isinstance(value, str) and value in shape.strings
    if isinstance(shape, Numbers):
        return isinstance(value, int | float) and not isinstance(value, bool) and value in shape
    if isinstance(shape, Array):
        return (
            isinstance(value, list)
            and len(value) >= shape.min_items
            and all(admits(shape.item(index), item, known) for index, item in enumerate(value))
        )
    return (
        isinstance(value, dict)
        and len(value) >= shape.min_properties
        and (shape.max_properties is None or len(value) <= shape.max_properties)
        and all(each.name in value for each in shape.properties if each.required)
        and all(admits(shape.member(name), member, known) for name, member in value.items())
    )
