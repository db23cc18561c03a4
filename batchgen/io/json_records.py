"""Finding the rows in a JSON or JSON Lines file, with their lines, without holding the file in memory."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from batchgen.errors import JobError
from batchgen.io.text import TextFile

Record = tuple[int, dict[str, Any]]

_CHUNK = 1 << 20
# Files that were joined with `cat` have byte-order marks between their records.
_NOT_SPACE = re.compile("[^ \t\n\r\ufeff\x1a]")
_USUAL_KEYS = ("data", "rows", "records", "items", "results", "value")
_DECODER = json.JSONDecoder(strict=False)


def records(text: TextFile, path: str | None, *, is_document: bool, alone: bool) -> Iterator[Record]:
    """`path` leads to the list of rows. Without it, a document that is one object is searched for them."""
    with text.open(newline=None) as stream:
        scanner = _Scanner(text, stream)
        is_first = True
        while start := scanner.peek():
            if path:
                values = scanner.items_under(path.split("."), path)
            elif start == "[":
                values = scanner.items()
            else:
                line, value = scanner.value()
                is_whole = is_first and is_document and path is None and not scanner.peek()
                values = ((line, row) for row in (_unwrapped(text, value, alone) if is_whole else [value]))
            is_first = False
            for line, value in values:
                if isinstance(value, list):
                    raise text.error(
                        line, 'a row is a list. Write each as an object, such as {"text": "..."}.'
                    )
                yield line, value if isinstance(value, dict) else {} if value is None else {"value": value}


def _unwrapped(text: TextFile, value: Any, alone: bool) -> list[Any]:
    """The rows of a file that is a single value: a wrapped list, a table as pandas writes it, or one row."""
    if not isinstance(value, dict) or not value:
        return [value]
    parts = list(value.values())
    if {"columns", "data"} <= set(value) <= {"columns", "data", "index"} and _is_grid(value):
        return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]]
    lists = [key for key, part in value.items() if _is_list_of_objects(part)]
    usual = [key for key in lists if key in _USUAL_KEYS]
    if len(usual) == 1 and (alone or len(value) == 1):
        return list(value[usual[0]])
    if not alone:
        return [value]
    if all(isinstance(part, dict) for part in parts):
        if all(key.isdigit() for key in value):
            return parts
        if all(part.keys() == parts[0].keys() for part in parts) and all(map(str.isdigit, parts[0])):
            return [{name: part[key] for name, part in value.items()} for key in parts[0]]
    if not lists and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    if len(lists := [key for key in lists if value[key]] or lists) > 1:
        raise JobError(
            f"{text.file.name} holds several lists that could be the rows: {', '.join(lists)}."
            f" Choose one with `records: {lists[0]}`, or set `records: ''` to read the object as one row."
        )
    return list(value[lists[0]]) if lists else [value]


def _is_grid(value: dict[str, Any]) -> bool:
    names, rows = value["columns"], value["data"]
    if not isinstance(names, list) or not isinstance(rows, list):
        return False
    return all(isinstance(row, list) and len(row) == len(names) for row in rows)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


class _Scanner:
    """Steps through the outer brackets itself, and leaves each row to the json module."""

    def __init__(self, text: TextFile, stream: TextIO) -> None:
        self._text, self._stream = text, stream
        self._buffer, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space; "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if not may_be_cut or not self._read_more():
                    raise self._invalid(error.pos, error.msg.removesuffix(" at")) from error
            except (ValueError, RecursionError) as error:
                raise self._text.error(
                    line, "a value is nested too deeply or has too many digits."
                ) from error
            else:
                # A number near the end of the buffer may go on after it.
                if end < len(self._buffer) - 2 or not self._read_more():
                    self._advance(end)
                    return line, value

    def items(self) -> Iterator[tuple[int, Any]]:
        for _ in self._members("[]"):
            yield self.value()

    def items_under(self, keys: Sequence[str], path: str) -> Iterator[tuple[int, Any]]:
        if self.peek() != ("{" if keys else "["):
            raise self._text.error(self._line, f"`records: {path}` does not lead to a list here.")
        if not keys:
            yield from self.items()
            return
        line, seen = self._line, []
        for _ in self._members("{}"):
            seen.append(str(self.value()[1]))
            self._expect(":")
            if seen[-1] == keys[0]:
                yield from self.items_under(keys[1:], path)
            else:
                self.value()
        if keys[0] not in seen:
            raise self._text.error(line, f"`records`: there is no {keys[0]!r}, only {', '.join(seen[:20])}.")

    def _members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of a list or an object. A comma after the last is harmless."""
        self._expect(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self._expect(",")
        self._expect(brackets[1])

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(self._at, f"Expecting {character!r}")
        self._at += 1

    def _invalid(self, position: int, problem: str) -> JobError:
        start, rest = self._line, self._buffer[position : position + 30].partition("\n")[0]
        before = self._buffer[self._at : position].rstrip()
        self._advance(position)
        if position >= len(self._buffer.rstrip()) or problem.startswith("Unterminated"):
            problem = "the file ends in the middle of a value. Check that it is complete"
        elif rest.startswith(("//", "/*", "#")):
            problem = "JSON has no comments. Remove this one"
        elif rest.startswith(("}", "]")) and before.endswith(","):
            problem = f"a comma comes straight before {rest[0]}. Remove it"
        elif rest.startswith(("'", "\u201c", "True", "False", "None")):
            problem = f'JSON has "straight double quotes", true, false and null, but this has {rest!r}'
        else:
            problem = f"not valid JSON at {rest!r}. {problem}"
        begun = f" (in the value that starts on line {start})" if start < self._line else ""
        return self._text.error(self._line, f"{problem}{begun}.")

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        more = self._stream.read(max(_CHUNK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
