"""The token budget for a job that gives none."""

from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.shapes import Array, Constants, SchemaNode, Shape, Text
from batchgen.grammar.schema.strings import Strings

FREE_TEXT_TOKENS = 512
_MOST_TOKENS = 2048
_OPEN_STRING_TOKENS = 256
_OPEN_LIST_ITEMS = 16
_NUMBER_TOKENS = 40
_TOKENS_PER_CHARACTER = 2  # Greek or Chinese, in a vocabulary made for English
_MAX_DEPTH = 12


def usual_tokens(root: SchemaNode) -> int:
    """Enough for the longest answer of a small bounded schema, and generous for any other."""
    return _tokens(root, 0, {})


def string_tokens(strings: Strings, unbounded: int) -> int:
    longest = strings.longest()
    return unbounded if longest is None else min(_MOST_TOKENS, longest * _TOKENS_PER_CHARACTER + 2)


def _tokens(node: SchemaNode, depth: int, known: dict[SchemaNode, int]) -> int:
    if node not in known:
        known[node] = _MOST_TOKENS  # what a recursion finds
        if depth < _MAX_DEPTH:
            known[node] = min(_MOST_TOKENS, max(_shape_tokens(s, depth + 1, known) for s in node.shapes))
    return known[node]


def _shape_tokens(shape: Shape, depth: int, known: dict[SchemaNode, int]) -> int:
    if isinstance(shape, Constants):
        return max(len(text.encode()) for text in shape.texts) + 1
    if isinstance(shape, Text):
        return string_tokens(shape.strings, _OPEN_STRING_TOKENS)
    if isinstance(shape, Numbers):
        return _NUMBER_TOKENS
    if isinstance(shape, Array):
        count = max(_OPEN_LIST_ITEMS, shape.min_items) if shape.max_items is None else shape.max_items
        first = sum(_tokens(node, depth, known) + 2 for node in shape.first)
        return 2 + first + (count * (_tokens(shape.rest, depth, known) + 2) if shape.rest else 0)
    listed = sum(len(each.name.encode()) + 6 + _tokens(each.node, depth, known) for each in shape.properties)
    return 2 + listed + _MOST_TOKENS * bool(shape.extras)
