"""`uniqueItems`, which no context-free grammar can express well.

A list of labels is kept free of repeats while it is written. Any other list loses them afterwards.
"""

import json
from bisect import bisect_left
from typing import Any

from batchgen.grammar.adjustments import Adjustment
from batchgen.grammar.answer import Veto
from batchgen.grammar.json_answers.description import shape_phrase
from batchgen.grammar.json_answers.partial import read_partial
from batchgen.grammar.schema.keywords import identity
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Object,
    SchemaNode,
    constants,
    reachable,
    shape_admits,
)


def unique_arrays(root: SchemaNode) -> list[Array]:
    shapes = (shape for node in reachable(root) for shape in node.shapes)
    return [shape for shape in shapes if isinstance(shape, Array) and shape.unique]


def without_repeats(
    node: SchemaNode | None, value: Any, path: tuple[str | int, ...], repeats: list[Adjustment]
) -> Any:
    """Adds to `repeats` each list that lost any."""
    shape = next((shape for shape in node.shapes if shape_admits(shape, value)), None) if node else None
    if isinstance(shape, Object):
        return {
            name: without_repeats(shape.member(name), member, (*path, name), repeats)
            for name, member in value.items()
        }
    if not isinstance(shape, Array):
        return value
    items = [without_repeats(shape.item(i), item, (*path, i), repeats) for i, item in enumerate(value)]
    distinct = list({identity(item): item for item in items}.values()) if shape.unique else items
    if len(distinct) < len(items):
        repeats.append(Adjustment(path, shape_phrase(shape), "repeated an item"))
    return distinct


def repeat_veto(root: SchemaNode, prefix: bytes) -> Veto | None:
    partial = read_partial(prefix.decode(errors="surrogateescape"))
    if not partial.frames or (frame := partial.frames[-1]).is_object:
        return None
    nodes: set[SchemaNode | None] = {root}
    for outer in partial.frames[:-1]:
        shapes = [shape for node in nodes if node for shape in node.shapes]
        if outer.is_object:
            nodes = {
                shape.member(json.loads(outer.keys[-1])) for shape in shapes if isinstance(shape, Object)
            }
        else:
            nodes = {shape.item(len(outer.items)) for shape in shapes if isinstance(shape, Array)}
    labels: set[bytes] = set()
    for shape in (shape for node in nodes if node for shape in node.shapes):
        if isinstance(shape, Constants) and any(text.startswith("[") for text in shape.texts):
            return None
        if isinstance(shape, Array):
            # In a union, a list that may repeat or hold other values could be the one being written.
            if not (shape.rest and (listed := shape.unique_labels)):
                return None
            if (here := constants(shape.item(len(frame.items)) or shape.rest)) is None:
                return None
            labels.update(text.encode() for text in (*listed, *here))
    used = frozenset(item.encode() for item in frame.items)
    if not used or not used <= labels:
        return None
    unused = sorted(labels - used)
    written = partial.text[frame.end :].encode(errors="surrogateescape")
    return lambda continuation: not _may_follow(written + continuation, unused)


def _may_follow(text: bytes, unused: list[bytes]) -> bool:
    """Whether `text` can come after an item without repeating one. `unused` is sorted."""
    if not text or text.startswith(b"]"):
        return True
    if len(text) <= 2 or not text.startswith(b", "):
        return bool(unused) and b", ".startswith(text)
    item = text[2:]
    for length in range(1, len(item) + 1):
        index = bisect_left(unused, item[:length])
        if index == len(unused) or not unused[index].startswith(item[:length]):
            return False
        if unused[index] == item[:length] and _may_follow(
            item[length:], unused[:index] + unused[index + 1 :]
        ):
            return True
    return True
