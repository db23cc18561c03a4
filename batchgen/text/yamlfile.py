"""Reads a YAML file that a person wrote into plain JSON-like values, remembering each key's line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from batchgen.errors import JobError
from batchgen.text.encoding import read_text

MAX_BYTES = 2 << 20
MAX_DEPTH = 200
MAX_VALUES = 100_000  # counted with aliases expanded
MAX_CHARACTERS = 16 << 20  # likewise

Location = tuple[str | int, ...]

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")

# YAML 1.1 reads `no` as false, `007` as 7 and `12:30` as 750. Here only JSON's spellings are not text.
_CONSTANTS = {"": None, "~": None} | {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
# A web page turns spaces into no-break ones. Those that indent, or follow a dash or a key, are put back.
_WIDE = "[\xa0\u2002-\u200a\u202f]"
_PASTED = re.compile(rf"^( ?|\w+:){_WIDE}", re.MULTILINE)
_STRUCTURE = re.compile(rf"^( |{_WIDE}|-(?= |{_WIDE}))*([\w.$-]+:{_WIDE})?", re.MULTILINE)
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class YamlFile:
    value: Any
    lines: Mapping[Location, int]

    def line(self, location: Sequence[str | int]) -> int | None:
        """The line of the value at `location`, or of the nearest enclosing one."""
        for length in range(len(location), 0, -1):
            if line := self.lines.get(tuple(location[:length])):
                return line
        return None


def read_yaml(path: Path) -> YamlFile:
    text = read_text(path, MAX_BYTES)
    if _PASTED.search(text):
        text = _STRUCTURE.sub(lambda found: re.sub(_WIDE, " ", found[0]), text)
    return parse_yaml(text, str(path))


def parse_yaml(text: str, name: str) -> YamlFile:
    builder = _Builder(_Parser(text), name)
    try:
        return YamlFile(builder.document(), builder.lines)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        source = "".join(text.splitlines()[line : line + 1])
        problem = " ".join(filter(None, (error.problem, error.context)))
        if fence := re.search("^```", text, re.MULTILINE):
            line = text.count("\n", 0, fence.start())
            problem = "this is a Markdown code fence. Keep only what stands between the fences"
        elif re.search(_WIDE, source):
            problem += ". The line has a no-break space; replace it with a plain one"
        elif "\t" in source:
            problem += ". Indent with spaces, not tabs"
        elif "{{" in source or source.count(": ") > 1:
            problem += ". Put text that holds {{ }} or a colon in quotes"
        raise JobError(f"{name}, line {line + 1}: not valid YAML: {problem}.") from error
    except yaml.YAMLError as error:
        raise JobError(f"{name} is not valid YAML: {str(error).splitlines()[0]}") from error


class _Builder:
    """Builds values from the parser's events, so that a limit stops the work as soon as it is passed."""

    def __init__(self, parser: Any, name: str) -> None:
        self.lines: dict[Location, int] = {}
        self._parser = parser
        self._name = name
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Any:
        self._parser.get_event()
        documents = []
        while not isinstance(start := self._parser.get_event(), yaml.StreamEndEvent):
            if (value := self._value(())) is not None:
                documents.append(value)
            if len(documents) > 1:
                raise self._error(start, "a second document starts here. Keep one in each file")
            self._parser.get_event()
        return documents[0] if documents else None

    def _value(self, location: Location) -> Any:
        event = self._parser.get_event()
        if len(location) > MAX_DEPTH:
            raise self._error(event, f"values are nested deeper than the limit of {MAX_DEPTH}")
        self.lines.setdefault(location, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"the alias *{event.anchor} has no finished anchor before it")
            value, values, characters = self._anchors[event.anchor]
            self._count(event, values, characters)
            return value
        if event.tag is not None and event.tag not in _TEXT_TAGS:
            raise self._error(event, f"the tag {event.tag} is not supported. Put text in quotes")
        values, characters = self._values, self._characters
        self._count(event, 1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(location)
        else:
            value = self._mapping(location)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - values, self._characters - characters)
        return value

    def _sequence(self, location: Location) -> list[Any]:
        items: list[Any] = []
        while not self._parser.check_event(yaml.SequenceEndEvent):
            items.append(self._value((*location, len(items))))
        self._parser.get_event()
        return items

    def _mapping(self, location: Location) -> dict[str, Any]:
        items: dict[str, Any] = {}
        while not isinstance(key := self._parser.get_event(), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._error(key, "a key must be plain text. Put text that starts with {{ in quotes")
            if not key.style and re.match(_WIDE, key.value):
                raise self._error(
                    key, "the line is indented with a no-break space. Replace it with a plain one"
                )
            here = (*location, key.value)
            if here in self.lines and key.value != "<<":
                raise self._error(key, f"`{key.value}` is already given on line {self.lines[here]}")
            self.lines[here] = _line(key)
            value = self._value(here)
            if key.value != "<<" or key.style:
                items[key.value] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise self._error(key, "`<<` takes a mapping or a list of mappings")
                items.update({name: item for name, item in merged.items() if name not in items})
        return items

    def _count(self, event: yaml.Event, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise self._error(event, f"with its aliases expanded, the file passes the limit of {limits}")

    def _error(self, event: yaml.Event, problem: str) -> JobError:
        return JobError(f"{self._name}, line {_line(event)}: {problem}.")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _plain_scalar(text: str) -> object:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if not text.lstrip("-").isdigit() and _FLOAT.fullmatch(text):
        return float(text)
    return text
