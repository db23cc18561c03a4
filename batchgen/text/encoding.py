"""Turning the bytes of a person's file into text."""

from pathlib import Path

from charset_normalizer import from_bytes

from batchgen.errors import JobError


def encoding_of(data: bytes, following: bytes = b"") -> str:
    """The codec for `data`. Where that is cut from a longer text, `following` is its next three bytes."""
    # Given a free choice, the library takes short UTF-8 or cp1252 for UTF-16, and refuses odd-looking text.
    unmarked = ["utf_16_le", "utf_16_be"] if data.count(0) > len(data) // 8 else ["utf_8", "cp1252"]
    known = ["utf_16", "utf_32", *unmarked]
    matches = [
        match
        for end in range(len(following) + 1)
        for match in from_bytes(
            data + following[:end], cp_isolation=known, threshold=99, preemptive_behaviour=False
        )
        if not str(match).startswith("\ufffe")  # a mark read in the wrong byte order
    ]
    best = max(
        matches, key=lambda m: (m.encoding == "utf_8", len(str(m).encode("ascii", "ignore"))), default=None
    )
    return best.encoding if best else "utf_8"


def decode(data: bytes, name: object) -> str:
    """The text with plain line ends, so that a prompt does not depend on the editor that saved it."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise JobError(f"{name} is not text in a known encoding. Save it as UTF-8.") from error
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if len(data) > max_bytes:
        raise JobError(f"{path} is larger than the limit of {max_bytes >> 20} MiB. Is it the right file?")
    return decode(data, path)
