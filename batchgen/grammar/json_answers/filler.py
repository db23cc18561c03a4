"""Short valid values, for the parts of an answer that the model did not get to write."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, product
from string import ascii_lowercase

from batchgen.errors import JobError
from batchgen.grammar.json_answers.partial import is_too_deep
from batchgen.grammar.limits import MAX_ANSWER_DEPTH, MAX_SHORTEST
from batchgen.grammar.schema.numbers import Numbers, exact
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    SchemaNode,
    Shape,
    Text,
    children,
    constants,
    reachable,
    to_json,
)
from batchgen.grammar.schema.strings import Strings, TooIntricate, one_of

_MAX_SEARCHES = 64
_MAX_VARIATIONS = 256


def settle(root: SchemaNode) -> None:
    """Give each node its shortest value, and drop whatever no value can satisfy."""
    nodes = reachable(root)
    parents: dict[SchemaNode, list[SchemaNode]] = {node: [] for node in nodes}
    for node in nodes:
        for child in dict.fromkeys(children(node)):
            parents[child].append(node)
    leaves: dict[Shape, str | None] = {}
    queue = dict.fromkeys(reversed(nodes))
    while queue:
        del queue[node := next(iter(queue))]
        best = preferred([_shortest(shape, node, leaves) for shape in node.shapes])
        if best is not None and (node.shortest is None or _cost(best) < _cost(node.shortest)):
            node.shortest = best
            queue |= dict.fromkeys(parents[node])
    if root.shortest is None:
        raise _impossible(root)
    if is_too_deep(root.shortest):
        raise JobError(
            f"schema: through `required` and `minItems`, every answer for # is nested deeper than the limit "
            f"of {MAX_ANSWER_DEPTH}. Flatten it"
        )
    for node in nodes:
        node.shapes = tuple(_pruned(s) for s in node.shapes if _shortest(s, node, leaves) is not None)


def preferred(texts: Sequence[str | None]) -> str | None:
    return min((text for text in texts if text is not None), key=_cost, default=None)


def finish_array(shape: Array, items: Sequence[str]) -> str | None:
    items, length = list(items), 0
    unused: dict[SchemaNode, Iterator[str]] = {}
    while len(items) < shape.min_items:
        if (node := shape.item(len(items))) is None:
            return None
        item = next(unused.setdefault(node, _unused(node, items)), None) if shape.unique else node.shortest
        if item is None:
            return None
        items.append(item)
        if (length := length + len(item) + 2) > MAX_SHORTEST:
            raise _too_long(node)
    return f"[{', '.join(items)}]"


def finish_object(shape: Object, written: dict[str, str]) -> str | None:
    members = dict(written)
    for each in shape.properties:
        if each.required and each.name not in members:
            if each.node.shortest is None:
                return None
            members[each.name] = each.node.shortest
    for each in shape.properties:
        if len(members) < shape.min_properties and each.node.shortest is not None:
            members.setdefault(each.name, each.node.shortest)
    for extra in shape.extras:
        names = (json.loads(key) for key in _unused(extra.names, ()))
        while len(members) < shape.min_properties and extra.node.shortest is not None:
            if (name := next(names, None)) is None:
                break
            members.setdefault(name, extra.node.shortest)
            if len(members) > MAX_SHORTEST // len('"": 0, '):
                raise _too_long(extra.node)
    if len(members) < shape.min_properties or len(members) > _or(shape.max_properties, len(members)):
        return None
    order = {each.name: index for index, each in enumerate(shape.properties)}
    ordered = sorted(members, key=lambda name: order.get(name, len(order)))
    return "{" + ", ".join(f"{to_json(name)}: {members[name]}" for name in ordered) + "}"


def _or(value: int | None, default: int) -> int:
    return default if value is None else value


def _cost(text: str) -> int:
    # null is the most honest filler: it claims nothing.
    return 0 if text == "null" else len(text.encode())


def _shortest(shape: Shape, node: SchemaNode, leaves: dict[Shape, str | None]) -> str | None:
    try:
        if isinstance(shape, Array):
            text = finish_array(shape, [])
        elif isinstance(shape, Object):
            text = finish_object(shape, {})
        elif shape in leaves:
            text = leaves[shape]
        elif isinstance(shape, Text) and shape.strings.min_length > MAX_SHORTEST:
            raise _too_long(node)
        else:
            text = leaves[shape] = next(_distinct(shape), None)
    except TooIntricate as error:
        raise JobError(
            f"schema: no text was found that meets `pattern` at {node.pointer} together with the "
            "other keywords there. Simplify the pattern"
        ) from error
    if text is not None and len(text) > MAX_SHORTEST:
        raise _too_long(node)
    return text


def _unused(node: SchemaNode, used: Collection[str]) -> Iterator[str]:
    """Values that are not in `used`, which may grow meanwhile."""
    if node.shortest is not None:
        values = chain([node.shortest], *map(_distinct, node.shapes))
        yield from (text for text in values if text not in used)


def _distinct(shape: Shape, depth: int = 0) -> Iterator[str]:
    """Different values of a shape, the shortest first."""
    if isinstance(shape, Constants):
        yield from sorted(shape.texts, key=_cost)
    elif isinstance(shape, Numbers):
        pieces = [shape]
        for piece in pieces:
            if (number := piece.simplest()) is not None:
                yield number
                value = exact(json.loads(number))
                pieces += [piece.above(value, exclusive=True), piece.below(value, exclusive=True)]
    elif isinstance(shape, Text):
        yield from map(to_json, _distinct_strings(shape.strings))
    else:
        seen: set[str] = set()
        for text in _variations(shape, depth):
            if text is not None and text not in seen:
                seen.add(text)
                yield text


def _distinct_strings(strings: Strings) -> Iterator[str]:
    if (first := strings.complete()) is None:
        return
    yield first
    seen = [first]
    # Searching gets slower with each string that it must avoid, so plain words are tried first.
    words = ("".join(letters) for length in (1, 2, 3) for letters in product(ascii_lowercase, repeat=length))
    for word in words:
        if (text := word.rjust(len(first), "a")) != first:
            if text not in strings:
                break
            seen.append(text)
            yield text
    for _ in range(_MAX_SEARCHES):
        if (other := replace(strings, forbidden=(*strings.forbidden, one_of(seen))).complete()) is None:
            return
        seen.append(other)
        yield other


def _variations(shape: Array | Object, depth: int) -> Iterator[str | None]:
    """The shortest array or object, then those that differ from it in one place, then in several."""

    def values(node: SchemaNode | None, most: int = 8 if depth else _MAX_VARIATIONS) -> Iterator[str]:
        for inner in node.shapes if node and depth < 2 else ():
            yield from islice(_distinct(inner, depth + 1), most)

    if isinstance(shape, Array):
        yield finish_array(shape, [])
        yield from (finish_array(shape, [item]) for item in values(shape.item(0)))
        return
    yield finish_object(shape, {})
    for each in shape.properties[:8]:
        yield from (finish_object(shape, {each.name: value}) for value in values(each.node))
    for extra in shape.extras:
        if extra.node.shortest is not None:
            yield from (
                finish_object(shape, {json.loads(k): extra.node.shortest}) for k in values(extra.names)
            )
    varied = {each.name: found for each in shape.properties[:8] if (found := list(values(each.node, 8)))}
    for chosen in islice(product(*varied.values()), _MAX_VARIATIONS):
        yield finish_object(shape, dict(zip(varied, chosen, strict=True)))


def _pruned(shape: Shape) -> Shape:
    if isinstance(shape, Object):
        return replace(
            shape,
            properties=tuple(each for each in shape.properties if each.node.shortest is not None),
            extras=tuple(e for e in shape.extras if e.names.shortest and e.node.shortest),
        )
    if not isinstance(shape, Array):
        return shape
    length = next((i for i, node in enumerate(shape.first) if node.shortest is None), len(shape.first))
    length = min(length, _or(shape.max_items, length))
    if length < len(shape.first) or not (shape.rest and shape.rest.shortest) or shape.max_items == length:
        return replace(shape, first=shape.first[:length], rest=None, max_items=length)
    if labels := shape.unique_labels:
        every = {*labels, *(text for node in shape.first for text in constants(node) or [str(id(node))])}
        return replace(shape, max_items=min(len(every), _or(shape.max_items, len(every))))
    return shape


def _too_long(node: SchemaNode) -> JobError:
    return JobError(
        f"schema: the shortest value for {node.pointer} is longer than the limit of {MAX_SHORTEST:,} "
        "characters. Lower `minItems`, `minProperties` or `minLength`, or put less in `required`"
    )


def _impossible(node: SchemaNode) -> JobError:
    seen = {node}
    while blocked := [child for child in _needed(node) if child.shortest is None]:
        if blocked[0] in seen:
            return JobError(
                f"schema: `$ref` at {node.pointer} requires itself without end. "
                "Make the recursive property optional or nullable"
            )
        seen.add(node := blocked[0])
    return JobError(f"schema: no value can satisfy {node.conflict} at {node.pointer}. Loosen or remove it")


def _needed(node: SchemaNode) -> Iterator[SchemaNode]:
    for shape in node.shapes:
        if isinstance(shape, Object):
            yield from (each.node for each in shape.properties if each.required)
        elif isinstance(shape, Array):
            yield from filter(None, map(shape.item, range(min(shape.min_items, len(shape.first) + 1))))
