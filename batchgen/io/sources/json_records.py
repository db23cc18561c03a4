"""Finding the rows in a JSON or JSON Lines file, with their lines, without holding the file in memory."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from batchgen.errors import JobError
from batchgen.io.sources.json_layouts import rows_of
from batchgen.io.sources.text import TextFile
from batchgen.io.specs import InputSpec
from batchgen.text.digits import SpelledFloat

Record = tuple[int, dict[str, Any]]

_CHUNK = 1 << 20
# Files that were joined with `cat` have byte-order marks between their records.
_NOT_SPACE = re.compile("[^ \t\n\r\ufeff\x1a]")
_LIST_ON_EACH_LINE = (
    "a row is a list. Write each as an object, or set `records: ''` to read each list into a column `value`."
)


def records(
    text: TextFile, spec: InputSpec, *, is_document: bool, alone: bool, spelled: bool = False
) -> Iterator[Record]:
    """`records` leads to the list of rows. Without it, a document that is one object is searched for them."""
    path = spec.records
    with text.open(newline=None) as stream:
        scanner = _Scanner(text, stream, SpelledFloat if spelled else float)
        is_first = True
        while start := scanner.peek():
            if path:
                values = scanner.items_under(path.split("."), path)
            elif start == "[" and (is_document or path is None):
                if not is_first and not is_document:
                    raise text.error(scanner.line, _LIST_ON_EACH_LINE)
                values = scanner.items()
            else:
                line, value = scanner.value()
                rows = [{"value": value} if start == "[" else value]
                if is_first and is_document and path is None and not scanner.peek():
                    rows = rows_of(value, text.file.name, spec.orient, alone=alone)
                values = ((line, row) for row in rows)
            is_first = False
            for line, value in values:
                if isinstance(value, list):
                    raise text.error(
                        line, 'a row is a list. Write each as an object, such as {"text": "..."}.'
                    )
                yield line, value if isinstance(value, dict) else {} if value is None else {"value": value}


def _constant(name: str) -> float | None:
    """Python writes NaN for what pandas lacks, in a column of any type."""
    return None if name == "NaN" else float(name)


class _Scanner:
    """Steps through the outer brackets itself, and leaves each row to the json module."""

    def __init__(self, text: TextFile, stream: TextIO, fraction: Callable[[str], float]) -> None:
        self._decoder = json.JSONDecoder(strict=False, parse_float=fraction, parse_constant=_constant)
        self._text, self._stream = text, stream
        self._buffer, self._at, self.line = "", 0, 1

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
        line = self.line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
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
            raise self._text.error(self.line, f"`records: {path}` does not lead to a list here.")
        if not keys:
            yield from self.items()
            return
        line, seen = self.line, []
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
        start, rest = self.line, self._buffer[position : position + 30].partition("\n")[0]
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
        begun = f" (in the value that starts on line {start})" if start < self.line else ""
        return self._text.error(self.line, f"{problem}{begun}.")

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        more = self._stream.read(max(_CHUNK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
