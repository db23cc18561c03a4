"""Standard error, as text for people or as one JSON object a line."""

import io
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from datetime import UTC, datetime
from typing import TextIO

log = logging.getLogger("batchgen")


@contextmanager
def logging_to_stderr(*, as_json: bool, quiet: bool) -> Iterator[None]:
    handler = _Stderr(sys.stderr if as_json else None)
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    with redirect_stderr(_AsWarnings()) if as_json else nullcontext():
        yield


class _AsWarnings(io.TextIOBase):
    """Takes in what libraries write to standard error by themselves."""

    def write(self, text: str) -> int:
        if text.strip():
            log.warning("%s", text.strip())
        return len(text)


_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Row text must not reach a terminal as escape sequences."""
    return text.translate(_CONTROLS)


class _Stderr(logging.Handler):
    """With no stream given it looks one up each time, since a live progress bar puts its own in place."""

    def __init__(self, stream: TextIO | None) -> None:
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the reader has gone, which is no reason to stop a run
            print(self.format(record), file=self._stream or sys.stderr, flush=True)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        return printable(label + super().format(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(line | getattr(record, "figures", {}), default=str)
