"""Writes nodes as a Lark grammar for JSON with `", "` and `": "` and no other whitespace.

llguidance's lexer is greedy and never backs up, so each terminal is exactly one JSON token.
"""

import json
from collections.abc import Iterable

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_GRAMMAR_BYTES, MAX_RULES
from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    SchemaNode,
    Shape,
    Text,
    reachable,
    to_json,
)

_COMMA = '", "'


def write_lark(root: SchemaNode) -> str:
    return _Writer(root).write()


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class _Writer:
    def __init__(self, root: SchemaNode) -> None:
        self._names = {node: f"n{index}" for index, node in enumerate(reachable(root))}
        self._symbols: dict[str, str] = {}
        self._leaves: dict[Shape, str] = {}
        self._lines = ["start: n0"]
        self._size = 0
        self._pointer = "#"

    def write(self) -> str:
        for node, name in self._names.items():
            self._pointer = node.pointer
            self._define(name, _either(self._shape(shape) for shape in node.shapes))
        return "\n".join(self._lines) + "\n"

    def _define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(self._lines[-1])
        if self._size > MAX_GRAMMAR_BYTES or len(self._lines) > MAX_RULES:
            raise JobError(
                f"schema: near {self._pointer}, the grammar passes the limit of {MAX_GRAMMAR_BYTES >> 20} "
                f"MiB or {MAX_RULES:,} rules. Use fewer `properties`, or drop `minProperties` and "
                "`maxProperties`"
            )

    def _symbol(self, prefix: str, body: str) -> str:
        if prefix + body not in self._symbols:
            name = self._symbols[prefix + body] = f"{prefix}{len(self._symbols)}"
            self._define(name, body)
        return self._symbols[prefix + body]

    def _shape(self, shape: Shape) -> str:
        if isinstance(shape, Array):
            return self._array(shape)
        if isinstance(shape, Object):
            return self._object(shape)
        if shape not in self._leaves:
            self._leaves[shape] = self._leaf(shape)
        return self._leaves[shape]

    def _leaf(self, shape: Constants | Text | Numbers) -> str:
        if isinstance(shape, Text):
            return self._symbol("T", shape.strings.terminal(as_json=True))
        if isinstance(shape, Numbers):
            body = shape.lark()
            return self._symbol("r" if body.startswith("%") else "T", body)
        scalars = [literal(text) for text in shape.texts if text[0] not in "[{"]
        options = [self._symbol("T", _either(scalars))] if scalars else []
        return _either(options + [_spell(json.loads(text)) for text in shape.texts if text[0] in "[{"])

    def _array(self, shape: Array) -> str:
        items = [self._names[node] for node in shape.first]
        tail = ""
        if shape.rest:
            rest = self._names[shape.rest]
            items = items or [rest]
            low = max(0, shape.min_items - len(items))
            high = "" if shape.max_items is None else shape.max_items - len(items)
            tail = f" ({_COMMA} {rest}){{{low},{high}}}" if high != 0 else ""
        for index in reversed(range(len(items))):
            rule = self._symbol("r", f"{_COMMA if index else ''} {items[index]}{tail}")
            tail = f" {rule}" + "?" * (index >= shape.min_items)
        return f'"["{tail} "]"'

    def _object(self, shape: Object) -> str:
        """One rule for each property and count of members before it, for the counts that matter."""
        low, high = shape.min_properties, shape.max_properties
        if high is not None and not shape.extras and high >= len(shape.properties):
            high = None
        top = min(len(shape.properties), max(low, 1) if high is None else high)
        after = {count: self._extras(shape, count) for count in range(top + 1)}
        for index, each in reversed(list(enumerate(shape.properties))):
            member = f'{literal(to_json(each.name))} ": " {self._names[each.node]}'
            before: dict[int, str | None] = {}
            for count in range(min(index, top) + 1):
                options = []
                if count != high and (rest := after.get(min(count + 1, top))):
                    options.append(f"{_COMMA if count else ''} {member} {rest}")
                if not each.required and (rest := after.get(count)):
                    options.append(rest)
                before[count] = self._symbol("r", _either(options)) if options else None
            after = before
        return f'"{{" {after[0]}'

    def _extras(self, shape: Object, count: int) -> str | None:
        """The end of an object that has `count` members so far."""
        low = max(0, shape.min_properties - count)
        high = None if shape.max_properties is None else shape.max_properties - count
        if not shape.extras or high == 0:
            return None if low else '"}"'
        members = (f'{self._names[extra.names]} ": " {self._names[extra.node]}' for extra in shape.extras)
        member = self._symbol("r", _either(members))
        more = f"({_COMMA} {member}){{{max(0, low - 1)},{'' if high is None else high - 1}}}" * (high != 1)
        return self._symbol("r", f'({_COMMA if count else ""} {member} {more}){"?" * (low == 0)} "}}"')


def _either(options: Iterable[str]) -> str:
    return " | ".join(options)


def _spell(value: object) -> str:
    if isinstance(value, list):
        return '"[" ' + f" {_COMMA} ".join(map(_spell, value)) + ' "]"'
    if isinstance(value, dict):
        members = (f'{_spell(key)} ": " {_spell(item)}' for key, item in value.items())
        return '"{" ' + f" {_COMMA} ".join(members) + ' "}"'
    return literal(to_json(value))
