"""A job's schema in the few keywords that servers know, and the way back for a value written under it.

It is written from the worked-out shapes, so `allOf`, `not`, `if` and references are already gone. It allows
every answer that the real schema does, and may allow more.
"""

from collections import Counter
from enum import IntEnum
from fractions import Fraction
from json import loads
from typing import Any

from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    SchemaNode,
    Shape,
    Text,
    admits,
    children,
    reachable,
)
from batchgen.server.patterns import portable_pattern

Schema = dict[str, Any]

WRAPPER = "answer"  # the one property of the object that stands around any other kind of answer

_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_LARGEST_BOUND = 2**53


class Detail(IntEnum):
    TYPES = 0
    BOUNDS = 1
    PATTERNS = 2  # and formats


def closed_object(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def wrapped(schema: Schema) -> Schema:
    return closed_object({WRAPPER: schema}, [WRAPPER])


def needs_wrapper(root: SchemaNode) -> bool:
    return len(root.shapes) != 1 or not isinstance(root.shapes[0], Object)


def can_be_strict(root: SchemaNode) -> bool:
    """OpenAI's `strict` has no maps and no tuples."""
    shapes = (shape for node in reachable(root) for shape in node.shapes)
    return not any(
        (isinstance(shape, Object) and shape.extras) or (isinstance(shape, Array) and shape.first)
        for shape in shapes
    )


def portable_schema(root: SchemaNode, detail: Detail, *, strict: bool) -> Schema:
    """It has an object at the root. With `strict`, an optional property is required and may be null."""
    return _Writer(root, detail, strict).document()


def null_for_absent(root: SchemaNode) -> frozenset[str]:
    """The names of the properties for which a null can only mean that they were left out."""
    objects = (shape for node in reachable(root) for shape in node.shapes if isinstance(shape, Object))
    properties = [each for shape in objects for each in shape.properties]
    nullable = {each.name for each in properties if admits(each.node, None)}
    return frozenset(each.name for each in properties if not each.required) - nullable


def restored(node: SchemaNode | None, value: Any) -> Any:
    """With its keys in the schema's order, no null for a property left out, and whole numbers as integers."""
    shapes = node.shapes if node else ()
    if isinstance(value, list):
        array = next((shape for shape in shapes if isinstance(shape, Array)), None)
        return [restored(array.item(n), item) for n, item in enumerate(value)] if array else value
    if isinstance(value, dict) and (objects := [shape for shape in shapes if isinstance(shape, Object)]):
        shape = objects[0] if len(objects) == 1 else min(objects, key=lambda each: _misfits(each, value))
        listed = {each.name: each for each in shape.properties if each.name in value}
        return {
            name: restored(shape.member(name), value[name])
            for name in dict.fromkeys([*listed, *value])
            if value[name] is not None
            or name not in listed
            or listed[name].required
            or admits(listed[name].node, None)
        }
    if isinstance(value, float) and value.is_integer():
        fractions = any(isinstance(shape, Numbers) and not shape.integer for shape in shapes)
        return int(value) if not fractions and admits(node, int(value)) else value
    return value


def _misfits(shape: Object, value: dict[str, Any]) -> int:
    """Enough to tell a union's variants apart, without going into nested values."""
    missing = sum(each.required and each.name not in value for each in shape.properties)
    return missing + sum(
        shape.member(name) is None or (isinstance(item, str | int) and not admits(shape.member(name), item))
        for name, item in value.items()
    )


class _Writer:
    def __init__(self, root: SchemaNode, detail: Detail, strict: bool) -> None:
        self._root, self._detail, self._strict = root, detail, strict
        uses = Counter([root, *(child for node in reachable(root) for child in children(node))])
        shared = (node for node, count in uses.items() if count > 1 and any(children(node)))
        self._names = {node: f"part{number}" for number, node in enumerate(shared, 1)}

    def document(self) -> Schema:
        root = self._root
        schema = wrapped(self._use(root)) if needs_wrapper(root) else self._define(root)
        definitions = {name: self._define(node) for node, name in self._names.items()}
        return schema | ({"$defs": definitions} if definitions else {})

    def _use(self, node: SchemaNode) -> Schema:
        return {"$ref": f"#/$defs/{self._names[node]}"} if node in self._names else self._define(node)

    def _define(self, node: SchemaNode) -> Schema:
        return _any_of([option for shape in node.shapes for option in self._options(shape)])

    def _options(self, shape: Shape) -> list[Schema]:
        if isinstance(shape, Constants):
            return _enums(shape)
        if isinstance(shape, Object):
            return [self._object(shape)]
        if isinstance(shape, Text):
            schema = {"type": "string"} | (_spelling(shape) if self._detail >= Detail.PATTERNS else {})
            bounds = {"minLength": shape.strings.min_length or None, "maxLength": shape.strings.max_length}
        elif isinstance(shape, Numbers):
            schema, bounds = {"type": "integer" if shape.integer else "number"}, _range(shape)
        else:
            schema = {"type": "array", "items": self._use(shape.rest) if shape.rest else {"type": "null"}}
            schema |= {"prefixItems": list(map(self._use, shape.first))} if shape.first else {}
            most = shape.max_items if shape.rest else len(shape.first)
            bounds = {"minItems": shape.min_items or None, "maxItems": most}
        known = {keyword: bound for keyword, bound in bounds.items() if bound is not None}
        return [schema | known if self._detail >= Detail.BOUNDS else schema]

    def _object(self, shape: Object) -> Schema:
        properties = {each.name: self._use(each.node) for each in shape.properties}
        for each in shape.properties:
            if self._strict and not each.required and not admits(each.node, None):
                own = properties[each.name]
                properties[each.name] = _any_of([*own.get("anyOf", [own]), {"type": "null"}])
        schema = closed_object(properties, [p.name for p in shape.properties if p.required or self._strict])
        if shape.extras:
            schema["additionalProperties"] = _any_of([self._use(extra.node) for extra in shape.extras])
        return schema


def _any_of(options: list[Schema]) -> Schema:
    return options[0] if len(options) == 1 else {"anyOf": options}


def _enums(shape: Constants) -> list[Schema]:
    """One for each type, since `strict` wants every schema to name its own."""
    by_type: dict[str, list[Any]] = {}
    for value in map(loads, shape.texts):
        name = _TYPES.get(type(value)) or ("array" if isinstance(value, list) else "object")
        by_type.setdefault(name, []).append(value)
    whole = {"null": 1, "boolean": 2}
    return [
        {"type": name} if whole.get(name) == len(values) else {"type": name, "enum": values}
        for name, values in by_type.items()
    ]


def _spelling(shape: Text) -> Schema:
    if shape.format in _FORMATS:
        return {"format": shape.format}
    required = shape.strings.required
    return {"pattern": portable_pattern(required[0])} if shape.patterns and required else {}


def _range(shape: Numbers) -> dict[str, Any]:
    def number(value: Fraction) -> int | float:
        return value.numerator if value.denominator == 1 else float(value)

    ends = (("minimum", "exclusiveMinimum", shape.low), ("maximum", "exclusiveMaximum", shape.high))
    return {
        (exclusive if bound[1] else inclusive): number(bound[0])
        for inclusive, exclusive, bound in ends
        if bound and abs(bound[0]) < _LARGEST_BOUND
    }
