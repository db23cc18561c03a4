"""Each field's probability: the product over the choices that the model made while writing it."""

import json
import math
from collections.abc import Iterator, Sequence

from batchgen.engine.request import Completion
from batchgen.grammar import Answer, AnswerGuide
from batchgen.questions.question import Question

_DECODER = json.JSONDecoder(strict=False)


def field_confidences(question: Question, completion: Completion, answer: Answer) -> tuple[float | None, ...]:
    """In the order of the format's fields. A field that is not the model's answer has none."""
    names = [field.name for field in question.format.fields]
    guide = completion.request.guide
    assert isinstance(guide, AnswerGuide)
    if answer.text is None or (data := guide.text()) is None:
        return (None,) * len(names)
    offsets = ((guide.offset(each.position), each.probability) for each in completion.decisions)
    choices = [(offset, probability) for offset, probability in offsets if offset is not None]
    spans = dict(_spans(data, names)) if question.format.is_record else {names[0]: (0, len(data) + 1)}

    def product(name: str) -> float | None:
        if name in answer.filled or name not in spans:
            return None
        first, stop = spans[name]
        return math.prod(probability for offset, probability in choices if first <= offset < stop)

    return tuple(map(product, names))


def _spans(data: bytes, names: Sequence[str]) -> Iterator[tuple[str, tuple[int, int]]]:
    """The bytes whose choices decide each field of an object, which may be unfinished.

    They start after the value before it, so as to include the choice to write the field at all. A
    field that was left out has those between its neighbours.
    """
    text = data.decode("latin-1")  # so that a character's index is its byte's
    left, previous_end, at = list(names), 0, 1
    while text.startswith('"', at):
        try:
            _, key_end = _DECODER.raw_decode(text, at)
            _, end = _DECODER.raw_decode(text, key_end + len(": "))
        except ValueError:
            return
        name = json.loads(data[at:key_end])
        at = end + len(", ")
        end += text[end - 1].isdigit()  # a number ends only with the choice of what follows it
        if name in left:
            yield from ((skipped, (previous_end, key_end)) for skipped in left[: left.index(name)])
            yield name, (previous_end, end)
            del left[: left.index(name) + 1]
        previous_end = end
    yield from ((name, (previous_end, len(data))) for name in left)
