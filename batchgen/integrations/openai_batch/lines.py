"""Reads a batch file one line at a time. A line that is not a JSON object spoils only itself."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from batchgen.errors import JobError
from batchgen.io.files import InputFile, local_stamp

MAX_LINE_CHARACTERS = 64 << 20
_PADDING = " \t\r\n\ufeff\x1a"  # files that were joined end to end have byte order marks inside
_UNDECODED = re.compile("[\udc80-\udcff]")


class Refusal(Exception):
    """Why one line gets no answer. `code` and `param` are as in the API's error object."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    text: str

    def parse(self) -> dict[str, Any]:
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise _invalid(f"is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Shorten it")
        if not self.text.isascii() and _UNDECODED.search(self.text):
            raise _invalid("is not UTF-8 text. Save the file as UTF-8")
        try:
            value = json.loads(self.text)
        except json.JSONDecodeError as error:
            where = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise _invalid(f"is not valid JSON: {where}. Write each request on one line") from None
        except (ValueError, RecursionError):
            raise _invalid("is nested too deeply, or has a number with too many digits") from None
        if not isinstance(value, dict):
            raise _invalid("is not a JSON object. Write one request on each line, with no list around them")
        return value


def find_file(name: str) -> InputFile:
    path = Path(name).expanduser()
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise JobError(f"The input {name} {problem}. Name a local JSON Lines file of requests.")
    return InputFile(str(path), local_stamp(str(path)), name)


def read_lines(file: InputFile) -> Iterator[Line]:
    """The lines that are not blank, numbered as an editor would."""
    with file.reading("JSON Lines"), file.stream() as stream:
        # JSON is Unicode. Taking one damaged line for a code page would garble all the others.
        encoding = file.encoding(rows=1).replace("cp1252", "utf_8")
        for number, text in enumerate(_split(io.TextIOWrapper(stream, encoding, "surrogateescape")), 1):
            if text:
                yield Line(number, text)


def _split(stream: TextIO) -> Iterator[str]:
    while text := stream.readline(MAX_LINE_CHARACTERS + 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = stream.readline(1 << 20)
        yield text if len(text) > MAX_LINE_CHARACTERS else text.strip(_PADDING)


def _invalid(problem: str) -> Refusal:
    return Refusal("invalid_json_line", f"The line {problem}.")
