"""Tells when the start of an answer stands at a choice among listed values."""

import json

from batchgen.grammar.answer import OpenLabels, among
from batchgen.grammar.json_answers.partial import read_partial
from batchgen.grammar.schema.shapes import Array, Object, SchemaNode, constants


def open_json_labels(root: SchemaNode, prefix: bytes) -> OpenLabels | None:
    partial = read_partial(prefix.decode(errors="surrogateescape"))
    nodes, path = [root], ""
    for frame in partial.frames:
        shapes = [shape for node in nodes for shape in node.shapes]
        if frame.awaits_key:
            return None
        if frame.is_object:
            step = frame.keys[-1]
            found = [shape.member(json.loads(step)) for shape in shapes if isinstance(shape, Object)]
        else:  # a list's items share one place, and each position of a tuple has its own
            arrays = [shape for shape in shapes if isinstance(shape, Array)]
            position = min(len(frame.items), max((len(shape.first) for shape in arrays), default=0))
            step, found = str(position or "*"), [shape.item(len(frame.items)) for shape in arrays]
        nodes, path = [node for node in found if node], f"{path}/{step}"

    listed = [constants(node) for node in nodes]
    if None in listed or not (
        partial.tail or partial.text.endswith((":", ",", " ", "[")) or not partial.text
    ):
        return None
    space = " " if not partial.tail and partial.text.endswith((":", ",")) else ""  # the next token has it
    texts = dict.fromkeys(space + text for texts in listed for text in texts or ())
    return among(texts, partial.tail.encode(errors="surrogateescape"), path + space)
