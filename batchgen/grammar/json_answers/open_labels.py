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
            found = [
                shape.member(json.loads(frame.keys[-1])) for shape in shapes if isinstance(shape, Object)
            ]
        else:
            found = [shape.item(len(frame.items)) for shape in shapes if isinstance(shape, Array)]
        nodes, path = [node for node in found if node], f"{path}/{frame.keys[-1] if frame.is_object else '*'}"

    listed = [constants(node) for node in nodes]
    if None in listed or not (
        partial.tail or partial.text.endswith((":", ",", " ", "[")) or not partial.text
    ):
        return None
    space = " " if not partial.tail and partial.text.endswith((":", ",")) else ""  # the next token has it
    texts = dict.fromkeys(space + text for texts in listed for text in texts or ())
    return among(texts, partial.tail.encode(errors="surrogateescape"), path + space)
