"""Shortens the start of a JSON answer to the part that decides what may follow."""

import json

from batchgen.grammar.answer import MAX_VERBATIM, PrefixSummary, split_last_character
from batchgen.grammar.json_answers.partial import ParseFrame, read_partial, whole_characters
from batchgen.grammar.schema.shapes import Array, Constants, Object, SchemaNode, Shape, Text

_MAX_LENGTH = 1_200


def summarise_json(root: SchemaNode, prefix: bytes) -> PrefixSummary | None:
    """Finished values become `""`, an object keeps only its last key, and a plain string only its length.

    From where a union leaves the shape in doubt, the text is kept as it is.
    """
    text, unfinished = split_last_character(prefix)
    partial = read_partial(text)
    if partial.text != text:
        return None
    if partial.tail.startswith(("[", "{")):  # the answer has ended
        return PrefixSummary(b"[]")
    starts = [*(frame.start for frame in partial.frames), len(text) - len(partial.tail)]
    node: SchemaNode | None = root
    outline, depth = "", 0
    for frame in partial.frames:
        if (found := _outline(_only_shape(node, text[frame.start]), frame)) is None:
            break
        depth += 1
        outline += found[0] + text[frame.end : starts[depth]]
        node = found[1]
    rest, in_plain_text = text[starts[depth] :], False
    shape = _only_shape(node, '"') if rest.startswith('"') else None
    if isinstance(shape, Text) and not shape.strings.required and not shape.strings.forbidden:
        whole = whole_characters(rest)
        length = len(json.loads(whole + '"'))
        outline += '"' + "a" * min(length, shape.strings.max_length or shape.strings.min_length)
        rest = rest[len(whole) :]
        in_plain_text = not rest and not unfinished
    if len(rest) > MAX_VERBATIM or len(outline) > _MAX_LENGTH:
        return None
    return PrefixSummary((outline + rest).encode() + unfinished, in_plain_text)


def _outline(shape: Shape | None, frame: ParseFrame) -> tuple[str, SchemaNode | None] | None:
    """What stands for the frame's finished parts, and the node of the part being written."""
    count = len(frame.items)
    if isinstance(shape, Array):
        alike = max(len(shape.first), shape.min_items, shape.max_items or 1)
        items = sorted(frame.items) if shape.unique_labels else ['""'] * min(count, alike)
        return "[" + ", ".join(items), shape.item(count)
    if not isinstance(shape, Object) or shape.extras:
        return None
    is_counted = shape.min_properties > 0 or shape.max_properties is not None
    keys = frame.keys[:count] if is_counted else frame.keys[:count][-1:]
    node = None if frame.awaits_key else shape.member(json.loads(frame.keys[-1]))
    return "{" + ", ".join(f'{key}: ""' for key in keys), node


def _only_shape(node: SchemaNode | None, opener: str) -> Shape | None:
    kind = {"{": Object, "[": Array, '"': Text}[opener]
    found = [
        shape
        for shape in (node.shapes if node else ())
        if isinstance(shape, kind)
        or (isinstance(shape, Constants) and any(text[0] == opener for text in shape.texts))
    ]
    return found[0] if len(found) == 1 else None
