"""Keeps a list of labels free of repeats while it is written, which no context-free grammar can do well."""

import json

from batchgen.grammar.answer import Veto
from batchgen.grammar.partial import read_partial
from batchgen.grammar.shapes import Array, Constants, Node, Object, constants, reachable


def has_unique_labels(root: Node) -> bool:
    return any(
        isinstance(shape, Array) and shape.unique and shape.rest and constants(shape.rest)
        for node in reachable(root)
        for shape in node.shapes
    )


def repeat_veto(root: Node, prefix: bytes) -> Veto | None:
    partial = read_partial(prefix.decode(errors="surrogateescape"))
    if not partial.frames or (frame := partial.frames[-1]).is_object:
        return None
    nodes: set[Node | None] = {root}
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
            if not (shape.unique and shape.rest and (listed := constants(shape.rest))):
                return None
            if (here := constants(shape.item(len(frame.items)) or shape.rest)) is None:
                return None
            labels.update(text.encode() for text in (*listed, *here))
    used = frozenset(item.encode() for item in frame.items)
    if not used or not used <= labels:
        return None
    unused = frozenset(labels) - used
    written = partial.text[frame.start + 1 + len(", ".join(frame.items)) :].encode(errors="surrogateescape")
    return lambda continuation: not _may_follow(written + continuation, unused)


def _may_follow(text: bytes, unused: frozenset[bytes]) -> bool:
    """Whether `text` can come after an item without repeating one."""
    if not text or text.startswith(b"]"):
        return True
    if len(text) <= 2 or not text.startswith(b", "):
        return bool(unused) and b", ".startswith(text)
    item = text[2:]
    return any(
        label.startswith(item)
        or (item.startswith(label) and _may_follow(item[len(label) :], unused - {label}))
        for label in unused
    )
