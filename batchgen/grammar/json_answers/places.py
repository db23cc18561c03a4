"""Where in its schema the start of a JSON answer stands."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from batchgen.grammar.json_answers.partial import ParseFrame, read_partial, whole_characters
from batchgen.grammar.schema.shapes import Array, Constants, Object, SchemaNode, Shape, admits
from batchgen.grammar.schema.strings import TooIntricate


@dataclass(frozen=True)
class Container:
    """An open list or object, with the shapes that it may still have."""

    frame: ParseFrame
    shapes: tuple[Array | Object, ...]

    @property
    def closer(self) -> bytes:
        return b"}" if self.frame.is_object else b"]"


@dataclass(frozen=True)
class Place:
    containers: tuple[Container, ...]  # from the outside in
    shapes: tuple[Shape, ...]  # of the value that has begun, or else of the one that comes next
    begun: str  # that value so far
    needs_space: bool = False  # the separator before it is half written
    is_after_value: bool = False  # the innermost container has a separator or its end to come

    def path(self, depth: int | None = None) -> tuple[str | int, ...]:
        """To the value, or to the container at `depth`."""
        frames = (each.frame for each in self.containers[:depth])
        return tuple(json.loads(frame.keys[-1]) if frame.is_object else len(frame.items) for frame in frames)


def find_place(root: SchemaNode, prefix: bytes) -> Place | None:
    """None in and around a key, inside a listed array or object, and after the answer's end."""
    text = prefix.decode(errors="ignore")
    partial = read_partial(text)
    tail = partial.tail
    if partial.text != text or tail[:1] in ("[", "{") or tail == whole_characters(tail) + '"':
        return None
    containers: list[Container] = []
    shapes = root.shapes
    for frame in partial.frames:
        opener = text[frame.start]
        if any(isinstance(s, Constants) and any(t[0] == opener for t in s.texts) for s in shapes):
            return None
        own = [
            s for s in shapes if isinstance(s, Array | Object) and isinstance(s, Object) == frame.is_object
        ]
        if len(own) > 1:  # in a union, where even a summary keeps the values as they are
            own = [s for s in own if all(map(_admits, _nodes(s, frame), frame.items))]
        containers.append(Container(frame, tuple(own)))
        if frame.items and frame.end == len(text):
            return Place(tuple(containers), (), "", is_after_value=True)
        if frame.awaits_key:
            return None
        nodes = [_node(shape, frame, len(frame.items)) for shape in own]
        shapes = tuple(shape for node in dict.fromkeys(nodes) if node for shape in node.shapes)
    if not tail and text.endswith('"'):
        return None
    return Place(tuple(containers), shapes, tail, needs_space=not tail and text.endswith((":", ",")))


def _nodes(shape: Array | Object, frame: ParseFrame) -> Iterator[SchemaNode | None]:
    return (_node(shape, frame, index) for index in range(len(frame.items)))


def _node(shape: Array | Object, frame: ParseFrame, index: int) -> SchemaNode | None:
    return shape.item(index) if isinstance(shape, Array) else shape.member(json.loads(frame.keys[index]))


@lru_cache(maxsize=4096)
def _admits(node: SchemaNode | None, item: str) -> bool:
    with suppress(TooIntricate):
        return admits(node, json.loads(item))
    return True
