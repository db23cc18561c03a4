"""Opening a text file in the encoding that it was saved in, and parking its rows in a spill file."""

import io
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TextIO, TypeVar

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.io.files import InputFile
from batchgen.io.sources.casts import cast, retyped
from batchgen.text.encoding import sniff_encoding

log = logging.getLogger(__name__)

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1\x15": "Parquet. Set `format: parquet`",
    b"ARROW1\0": "Arrow. Set `format: arrow`",
    b"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"```": "wrapped in a Markdown code fence. Remove the ``` on line 1 and at the end",
}
_BAD_BYTES = re.compile("[\udc80-\udcff]+")

T = TypeVar("T")


@dataclass(frozen=True)
class TextFile:
    file: InputFile
    encoding: str

    @contextmanager
    def open(self, *, newline: str | None = "", errors: str = "strict") -> Iterator[TextIO]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with self.file.stream() as stream:
            yield io.TextIOWrapper(stream, encoding, errors, newline)

    def where(self, line: int) -> str:
        return f"{self.file.name}, line {line}"

    def error(self, line: int, problem: str) -> JobError:
        return JobError(f"{self.where(line)}: {problem}")


def read_text(file: InputFile, encoding: str | None, parse: Callable[[TextFile], T]) -> T:
    """Calls `parse`, and again if a file that began like UTF-8 turns out to be Windows-1252."""
    with file.stream() as stream:
        head = stream.read(4096)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise JobError(f"{file.name} is {kind}.")
    guess = sniff_encoding(head)
    text = TextFile(file, encoding or ("utf-8" if guess == "cp1252" else guess))
    try:
        try:
            return parse(text)
        except UnicodeDecodeError:
            if encoding or text.encoding != "utf-8" or not _looks_western(text):
                raise
        text = replace(text, encoding="cp1252")
        result = parse(text)
    except UnicodeError as error:
        raise _undecodable(text) from error
    log.warning(
        "%s is not UTF-8, so it was read as cp1252. If letters look wrong, set `encoding`.", file.name
    )
    return result


def _looks_western(text: TextFile) -> bool:
    """Accented letters stand among plain ones. Other scripts make runs, and damaged UTF-8 is mostly valid."""
    stray = other = 0
    with text.open(errors="surrogateescape") as lines:
        for line in lines:
            if not line.isascii():
                count = sum(len(run) for run in _BAD_BYTES.findall(line) if len(run) < 4)
                stray += count
                other += len(line) - len(line.encode("ascii", "ignore")) - count
    return other * 10 <= stray


def _undecodable(text: TextFile) -> JobError:
    is_wide = text.encoding.startswith(("utf-16", "utf-32"))
    mark = re.compile("\ufffd") if is_wide else _BAD_BYTES
    number, near = 0, ""
    try:
        with text.open(errors="replace" if is_wide else "surrogateescape") as lines:
            for line in lines:
                number += 1
                if found := mark.search(line):
                    near = (
                        f" after {line[max(found.start() - 30, 0) : found.start()]!r}"
                        if found.start()
                        else ""
                    )
                    break
    except UnicodeError:  # such as UTF-16 with no byte-order mark
        number += 1
    return text.error(
        number,
        f"the text{near} is not valid {text.encoding.removesuffix('-sig')}. Save the whole file as UTF-8,"
        " or name its `encoding`, such as cp1252, cp1251, gbk or shift_jis.",
    )


def typed_batch(
    text: TextFile, batch: pa.RecordBatch, lines: Sequence[int], types: Mapping[str, pa.DataType]
) -> pa.RecordBatch:
    """Applies the job's `types` while each row's line is still known."""
    schema = retyped(batch.schema, types)
    if schema == batch.schema:
        return batch
    columns = [cast(batch[f.name], f.type, f.name, lambda row: text.where(lines[row])) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
