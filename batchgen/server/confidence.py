"""Each field's probability, from the log-probabilities of the tokens that wrote its value."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from batchgen.grammar import Answer, AnswerFormat
from batchgen.server.client import Token
from batchgen.server.constraints import RequestForm
from batchgen.server.schemas import WRAPPER

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,:]*")
_THOUGHT_END = b"</think>"


def field_confidences(
    form: AnswerFormat, constraint: RequestForm, tokens: Sequence[Token], answer: Answer
) -> tuple[float | None, ...]:
    """In the order of the format's fields. Keys and punctuation are no choice, and do not count."""
    names = [field.name for field in form.fields]
    if answer.text is None or not tokens:
        return (None,) * len(names)
    data = b"".join(token.data for token in tokens)
    start = data.rfind(_THOUGHT_END) + len(_THOUGHT_END) if _THOUGHT_END in data else 0
    members = dict(_members(data, start)) if constraint.wraps or form.is_record else {}
    labels = constraint.labels
    if not form.is_record:
        labels = {names[0]: labels.get(WRAPPER, [])} if WRAPPER in members else {}
        members = {names[0]: members.get(WRAPPER, (start, len(data)))}
    elif constraint.wraps and WRAPPER in members:
        members, labels = dict(_members(data, members[WRAPPER][0])), {}
    offsets = list(accumulate((len(token.data) for token in tokens), initial=0))

    def product(name: str) -> float | None:
        if name in answer.filled or name not in members:
            return None
        first, stop = members[name]
        listed = [label.encode() for label in labels.get(name, ())]
        return math.prod(
            _among(
                token, [(data[:first] + label)[at:] for label in listed if label.startswith(data[first:at])]
            )
            for token, at in zip(tokens, offsets, strict=False)
            if at < stop and at + len(token.data) > first
        )

    return tuple(map(product, names))


def _among(token: Token, endings: Sequence[bytes]) -> float:
    """Some servers report probabilities before the mask, so those of a label are shared out again here."""

    def leads_on(data: bytes) -> bool:
        return any(data and (ending.startswith(data) or data.startswith(ending)) for ending in endings)

    if not leads_on(token.data):
        return token.probability
    rivals = sum(each.probability for each in token.others if each.data != token.data and leads_on(each.data))
    return token.probability / (token.probability + rivals) if rivals else 1.0


def _members(data: bytes, start: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """The bytes of each finished value of the first object after `start`."""
    text = data.decode("latin-1")  # so that a character's index is its byte's

    def skip(at: int) -> int:
        return found.end() if (found := _BETWEEN.match(text, at)) else at

    at = text.find("{", start) + 1
    while at and text.startswith('"', at := skip(at)):
        try:
            _, key_end = _DECODER.raw_decode(text, at)
            name, first = json.loads(data[at:key_end]), skip(key_end)
            _, at = _DECODER.raw_decode(text, first)
        except (ValueError, RecursionError):
            return
        yield name, (first, at)
