"""Tells the model in plain words what the answer looks like."""

from collections.abc import Iterator
from fractions import Fraction

from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    Property,
    SchemaNode,
    Shape,
    Text,
    children,
    to_json,
)

# The description is part of every prompt, so a very large schema is described only from the top.
_MAX_CHARACTERS = 6_000
_MAX_DEPTH = 8
_FORMATS = {
    "date": "date as YYYY-MM-DD",
    "time": "time as HH:MM:SSZ",
    "date-time": "date and time as YYYY-MM-DDTHH:MM:SSZ",
}


def describe_schema(root: SchemaNode) -> str:
    for depth in range(_MAX_DEPTH, 0, -1):
        lines = list(_field_lines(root, depth, "", {}))
        if sum(map(len, lines)) <= _MAX_CHARACTERS:
            break
    if all(isinstance(shape, Object) for shape in root.shapes) and lines:
        opening = "Answer with a JSON object that has these fields:"
    else:
        opening = f"Answer in JSON: {_phrase(root)}." + " Objects have these fields:" * bool(lines)
    return "\n".join(
        [*filter(None, [_one_line(root.description)]), opening, *_meaning_lines(root, ""), *lines]
    )


def _field_lines(
    node: SchemaNode, depth: int, indent: str, told: dict[tuple[str, ...], None]
) -> Iterator[str]:
    variants = _objects(node)
    fields: dict[str, list[Property]] = {}
    for each in (each for shape in variants for each in shape.properties):
        fields.setdefault(each.name, []).append(each)
    key = tuple(each[0].node.pointer for each in fields.values())
    if depth == 0 or key in told:
        return
    told[key] = None
    for name, found in fields.items():
        nodes = list(dict.fromkeys(each.node for each in found))
        line = f"{indent}- {name} ({' or '.join(dict.fromkeys(map(_phrase, nodes)))}"
        line += ")" if len(found) == len(variants) and all(each.required for each in found) else "; optional)"
        described = next((each.description for each in _with_items(nodes[0]) if each.description), "")
        yield f"{line}: {_one_line(described)}" if described else line
        yield from _meaning_lines(nodes[0], indent + "  ")
        for inner in nodes:
            yield from _field_lines(inner, depth - 1, indent + "  ", told)


def _meaning_lines(node: SchemaNode, indent: str) -> Iterator[str]:
    for each in _with_items(node):
        yield from (f"{indent}{text}: {_one_line(meaning)}" for text, meaning in each.meanings.items())


def _with_items(node: SchemaNode) -> list[SchemaNode]:
    return [node, *(shape.rest for shape in node.shapes if isinstance(shape, Array) and shape.rest)]


def _objects(node: SchemaNode) -> list[Object]:
    """The objects that a node holds, itself or in its lists and maps."""
    nodes, found = [node], []
    for each in nodes:
        found += [shape for shape in each.shapes if isinstance(shape, Object) and shape.properties]
        if not found:
            nodes += [child for child in dict.fromkeys(children(each)) if child not in nodes]
    return found


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _phrase(node: SchemaNode, depth: int = 0) -> str:
    if {type(shape) for shape in node.shapes} >= {Object, Array, Text, Numbers}:
        return "any JSON value"
    return " or ".join(dict.fromkeys(shape_phrase(shape, depth) for shape in node.shapes))


def shape_phrase(shape: Shape, depth: int = 0) -> str:
    if isinstance(shape, Constants):
        if set(shape.texts) - {"null"} == {"true", "false"}:
            return "true or false" + " or null" * ("null" in shape.texts)
        return "one of " * (len(shape.texts) > 1) + ", ".join(shape.texts)
    if isinstance(shape, Text):
        kind = _FORMATS.get(shape.format or "", shape.format) or "string"
        kind = f"exact quote from the {shape.quote}" if shape.quote else kind
        kind += "".join(f" matching {source}" for source in shape.patterns)
        kind += "".join(f", {bound}" for bound in shape.bounds)
        return kind + _count(shape.strings.min_length, shape.strings.max_length, "characters")
    if isinstance(shape, Numbers):
        words = ["integer" if shape.integer else "number"]
        words += [f"{'above' if shape.low[1] else 'at least'} {_number(shape.low[0])}"] if shape.low else []
        words += [f"{'below' if shape.high[1] else 'at most'} {_number(shape.high[0])}"] if shape.high else []
        return ", ".join(words + ([f"a multiple of {_number(shape.step)}"] if shape.step else []))
    if isinstance(shape, Object) or depth > 2:
        return "object" if isinstance(shape, Object) else "list"
    items = dict.fromkeys(_phrase(node, depth + 1) for node in (*shape.first, shape.rest) if node)
    counted = _count(shape.min_items, shape.max_items, "items") + ", without repeats" * shape.unique
    return f"list{counted}, each {' then '.join(items)}" if items else "empty list"


def _count(low: int, high: int | None, noun: str) -> str:
    if high is None:
        return f" of at least {low} {noun}" if low > 1 else ""
    return f" of {'up' if low == 0 else low} to {high} {noun}" if low != high else f" of {low} {noun}"


def _number(value: Fraction) -> str:
    return to_json(int(value) if value.denominator == 1 else float(value))
