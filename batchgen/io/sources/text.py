"""A text file that holds a table, and the line that a fault is on."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

from batchgen.errors import JobError
from batchgen.io.files import InputFile

log = logging.getLogger(__name__)

_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. End its name in .xlsx or .zip",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. End its name in .xls",
    b"PAR1\x15": "Parquet. Set `format: parquet`",
    b"ARROW1\0": "Arrow. Set `format: arrow`",
    b"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    b"\xfd7zXZ": "compressed with xz. Add .xz to its name",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Add .zst to its name",
    b"BZh91AY": "compressed with bzip2. Add .bz2 to its name",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"```": "wrapped in a Markdown code fence. Remove the ``` on line 1 and at the end",
}


@dataclass(frozen=True)
class TextFile:
    file: InputFile
    encoding: str

    @contextmanager
    def open(self, *, newline: str | None = "") -> Iterator[TextIO]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        try:
            with self.file.stream() as stream:
                yield io.TextIOWrapper(stream, encoding, newline=newline)
        except UnicodeDecodeError as error:
            with self.file.stream() as stream:
                lines = io.TextIOWrapper(stream, encoding, "replace")
                number = next(number for number, line in enumerate(lines, 1) if "\ufffd" in line)
            advice = "Save the whole file as UTF-8, or name its `encoding`, such as cp1251, gbk or shift_jis."
            raise self.error(number, f"the text is not valid {self.encoding}. {advice}") from error

    def where(self, line: int) -> str:
        return f"{self.file.name}, line {line}"

    def error(self, line: int, problem: str) -> JobError:
        return JobError(f"{self.where(line)}: {problem}")


def open_text(file: InputFile, encoding: str | None, limit: int | None) -> TextFile:
    with file.stream() as stream:
        head = stream.read(512)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise JobError(f"{file.name} is {kind}.")
    if head.startswith((b"ustar\0", b"ustar  \0"), 257):
        raise JobError(f"{file.name} is a tar archive. Unpack it.")
    text = TextFile(file, encoding or file.encoding(limit))
    if text.encoding == "cp1252" and not encoding:
        log.warning(
            "%s is not UTF-8, so it was read as cp1252. If letters look wrong, set `encoding`.", file.name
        )
    return text
