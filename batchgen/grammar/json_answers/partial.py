"""Reads the start of a JSON document that the grammar has been writing."""

import re
from dataclasses import dataclass, field

from batchgen.grammar.limits import MAX_ANSWER_DEPTH

_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")|(?P<open>".*)|[\[\]{}]|[,:] ?|[^\[\]{},:"]+', re.S)
_WHOLE_CHARACTERS = re.compile(r'"(?:[^"\\]++|\\u....|\\[^u])*+', re.S)
_WORDS = ("true", "false", "null")


@dataclass
class ParseFrame:
    """An array or object that is still open. Its finished parts are kept as JSON text."""

    start: int
    end: int  # of the last finished item, or of the bracket
    is_object: bool
    items: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    @property
    def awaits_key(self) -> bool:
        return self.is_object and len(self.keys) == len(self.items)

    def add(self, part: str, end: int) -> None:
        if self.awaits_key:
            self.keys.append(part)
        else:
            self.items.append(part)
            self.end = end


@dataclass(frozen=True)
class Partial:
    """The open frames from the outside in, and the key or scalar that may not have ended yet."""

    text: str
    frames: list[ParseFrame]
    tail: str


def read_partial(text: str) -> Partial:
    frames: list[ParseFrame] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("[", "{"):
            if len(frames) == MAX_ANSWER_DEPTH:
                return Partial(text[: match.start()], frames, "")
            frames.append(ParseFrame(match.start(), match.end(), token == "{"))
        elif token in ("]", "}"):
            start = frames.pop().start
            if not frames:
                return Partial(text, [], text)
            frames[-1].add(text[start : match.end()], match.end())
        elif token[0] not in ",:":
            has_ended = match.end() < len(text) or match.lastgroup == "string" or token in _WORDS
            if not frames or not has_ended:
                return Partial(text, frames, token)
            frames[-1].add(token, match.end())
    return Partial(text, frames, "")


def is_too_deep(text: str) -> bool:
    return text.count("[") + text.count("{") > MAX_ANSWER_DEPTH and read_partial(text).text != text


def whole_characters(string: str) -> str:
    """A started JSON string, up to any closing quote or unfinished escape."""
    match = _WHOLE_CHARACTERS.match(string)
    return match[0] if match else ""
