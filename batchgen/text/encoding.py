"""Turning the bytes of a person's file into text."""

import re
from pathlib import Path

from batchgen.errors import JobError

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_NOT_WESTERN = re.compile(rb"\0|[\xb0-\xff]{4}")  # nearly any bytes are valid cp1252, other scripts' too
# A text is judged by its mark, or up to its first line that is not ASCII, so that later damage is an error.
_SAMPLE = re.compile(rb"(?:\xff\xfe|\xfe\xff)..|[^\0\x80-\xff]*[\x80-\xff][^\0\n]*\n|.*", re.DOTALL)
# Text that was copied from Markdown with its code fence. The lines keep their numbers.
_FENCED = re.compile(r"\A(\s*)(`{3,}|~{3,})[\w ]*(\n.*\n) *\2\s*\Z", re.DOTALL)


def is_plain(data: bytes) -> bool:
    return data.isascii() and b"\0" not in data


def encoding_of(data: bytes) -> str:
    """The codec for a text that starts with `data`."""
    if is_plain(data):  # which spares most commands a tenth of a second of imports
        return "utf-8"
    from chardet import detect

    sample = next(_SAMPLE.finditer(data))[0]
    known = _UNICODE + ["cp1252"] * (not _NOT_WESTERN.search(sample))
    found = detect(
        sample, max_bytes=len(sample), include_encodings=known, no_match_encoding="utf-8", compat_names=False
    )
    return found["encoding"] or "utf-8"


def decode(data: bytes, name: object) -> str:
    """The text with plain line ends, so that a prompt does not depend on the editor that saved it."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise JobError(f"{name} is not text in a known encoding. Save it as UTF-8.") from error
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return _FENCED.sub(r"\1\3", text)


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if len(data) > max_bytes:
        raise JobError(f"{path} is larger than the limit of {max_bytes >> 20} MiB. Is it the right file?")
    return decode(data, path)
