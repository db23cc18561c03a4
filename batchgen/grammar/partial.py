"""Reads the start of a JSON document that the grammar has been writing."""

import re
from dataclasses import dataclass, field

from batchgen.grammar.limits import MAX_ANSWER_DEPTH

_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")|(?P<open>".*)|[\[\]{}]|[,:] ?|[^\[\]{},:"]+', re.S)


@dataclass
class Frame:
    """An array or object that is still open. Its finished parts are kept as JSON text."""

    start: int
    is_object: bool
    items: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    @property
    def awaits_key(self) -> bool:
        return self.is_object and len(self.keys) == len(self.items)


@dataclass(frozen=True)
class Partial:
    """The open frames from the outside in, and the key or scalar that may not have ended yet."""

    text: str
    frames: list[Frame]
    tail: str


def read_partial(text: str) -> Partial:
    frames: list[Frame] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("[", "{"):
            if len(frames) == MAX_ANSWER_DEPTH:
                return Partial(text[: match.start()], frames, "")
            frames.append(Frame(match.start(), token == "{"))
        elif token in ("]", "}"):
            start = frames.pop().start
            if not frames:
                return Partial(text, [], text)
            frames[-1].items.append(text[start : match.end()])
        elif token[0] not in ",:":
            if not frames or (match.end() == len(text) and match.lastgroup != "string"):
                return Partial(text, frames, token)
            (frames[-1].keys if frames[-1].awaits_key else frames[-1].items).append(token)
    return Partial(text, frames, "")
