"""Finishes a JSON answer that ran out of tokens."""

import json
import re

from batchgen.errors import JobError
from batchgen.grammar.json_answers.filler import finish_array, finish_object, preferred
from batchgen.grammar.json_answers.partial import Partial, whole_characters
from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import Array, Constants, Object, SchemaNode, Shape, Text, admits, to_json
from batchgen.grammar.schema.strings import TooIntricate

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def close_json(root: SchemaNode, partial: Partial) -> str | None:
    """Every finished value is kept. The one being written is completed if it can be, and else dropped."""
    try:
        return _Closer(partial).close(root, 0)
    except (TooIntricate, JobError):  # no filler was found, or it is too long
        return None


class _Closer:
    def __init__(self, partial: Partial) -> None:
        self._partial = partial
        self._known: dict[tuple[SchemaNode, int], str | None] = {}

    def close(self, node: SchemaNode | None, depth: int) -> str | None:
        if node is None:
            return None
        if (node, depth) not in self._known:
            self._known[node, depth] = preferred([self._close_as(shape, depth) for shape in node.shapes])
        return self._known[node, depth]

    def _close_as(self, shape: Shape, depth: int) -> str | None:
        frames = self._partial.frames
        if depth == len(frames):
            return _close_scalar(shape, self._partial.tail) if self._partial.tail else None
        frame = frames[depth]
        if isinstance(shape, Constants):
            return _close_scalar(shape, self._partial.text[frame.start :])
        if isinstance(shape, Array) and not frame.is_object:
            items = frame.items
            if not all(admits(shape.item(index), json.loads(item)) for index, item in enumerate(items)):
                return None
            last = self.close(shape.item(len(items)), depth + 1)
            items = items if last is None else [*items, last]
            return finish_array(shape, list(dict.fromkeys(items)) if shape.unique else items)
        if isinstance(shape, Object) and frame.is_object:
            names = [json.loads(key) for key in frame.keys]
            members = dict(zip(names, frame.items, strict=False))
            if not all(admits(shape.member(name), json.loads(text)) for name, text in members.items()):
                return None
            if not frame.awaits_key and (last := self.close(shape.member(names[-1]), depth + 1)):
                members[names[-1]] = last
            return finish_object(shape, members)
        return None


def _close_scalar(shape: Shape, start: str) -> str | None:
    if isinstance(shape, Constants):
        return preferred([text for text in shape.texts if text.startswith(start)])
    if isinstance(shape, Numbers) and (number := _NUMBER.match(start)):
        return number[0] if json.loads(number[0]) in shape else None
    if isinstance(shape, Text) and (whole := whole_characters(start)):
        written = json.loads(whole + '"')
        text = shape.strings.complete(written)
        return None if text is None else whole + to_json(text[len(written) :])[1:]
    return None
