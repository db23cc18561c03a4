"""What a detour makes of the commas and brackets that the model wrote after its value."""

import re

from batchgen.grammar.adjustments import Adjustment
from batchgen.grammar.detours import Fits, Rejoin, common_length
from batchgen.grammar.json_answers.description import shape_phrase
from batchgen.grammar.json_answers.places import Container, Place, find_place
from batchgen.grammar.schema.shapes import Array, SchemaNode


def punctuate(root: SchemaNode, text: bytes, written: bytes, fits: Fits) -> Rejoin:
    """As much of `written` as the grammar has after `text`.

    A comma where it has only a bracket becomes that bracket, and the other way round. In a list, that
    changes the count of items, which is an adjustment.
    """
    wanted = respaced(written)
    length = next((n for n in range(len(wanted), 0, -1) if fits(text + wanted[:n])), 0)
    kept, refused = wanted[:length], wanted[length : length + 1]
    adjustments: tuple[Adjustment, ...] = ()
    if refused in (b",", b"]", b"}") and (place := find_place(root, text + kept)) and place.containers:
        inner = place.containers[-1]
        other = next((each for each in (inner.closer, b",") if fits(text + kept + each)), b"")
        if refused in (b",", inner.closer) and not (text + kept).endswith((b",", b" ")):
            adjustments = _miscount(place, inner, wants_more=refused == b",")
        kept += other
    same = common_length(written, kept)
    return Rejoin(text + kept, adjustments, dropped=len(written) - same, added=kept[same:])


def respaced(punctuation: bytes) -> bytes:
    """With no whitespace but one space after a comma, as the grammar has it."""
    marks = re.match(rb"[\s\]},]*", punctuation)
    assert marks
    bare, rest = re.sub(rb"\s", b"", marks[0]), punctuation[marks.end() :]
    return bare + b" " + rest if bare.endswith(b",") and not punctuation.endswith(b",") else bare + rest


def _miscount(place: Place, container: Container, *, wants_more: bool) -> tuple[Adjustment, ...]:
    """Which properties an object has is the schema's to say, unless the model names them."""
    counted = [
        shape for shape in container.shapes if isinstance(shape, Array) or (shape.extras and wants_more)
    ]
    if not counted:
        return ()
    count = len(container.frame.items) + bool(place.begun)
    deed = f"went on after {count}" if wants_more else f"stopped after {count}"
    return (Adjustment(place.path(-1), shape_phrase(counted[0]), deed),)
