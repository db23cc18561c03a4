"""One input file, local or remote, as it was when it was found."""

import lzma
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import BatchgenError, JobError
from batchgen.io.disk import writing
from batchgen.io.formats import compression_of, format_of
from batchgen.io.remote import SCHEME, remote_error
from batchgen.io.specs import InputFormat
from batchgen.text.encoding import encoding_of, is_plain

_BLOCK = 1 << 16
_UNPACKING = (EOFError, NotImplementedError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_FAILURES = (OSError, OverflowError, UnicodeError, pa.ArrowException, *_UNPACKING)


@dataclass(frozen=True)
class InputFile:
    path: str
    stamp: str
    shown: str
    """The path as the job would write it, which holds the Hive partitions."""
    remote: Any = field(default=None, compare=False)
    """The pyarrow file system, for a file that is not local."""
    member: str | None = None
    """The table's name inside a zip archive."""

    @property
    def format(self) -> InputFormat | None:
        return format_of(self.member or "") or format_of(self.path)

    @property
    def name(self) -> str:
        return SCHEME + self.path if self.remote else self.path

    def open(self) -> pa.NativeFile:
        return self.remote.open_input_file(self.path) if self.remote else pa.OSFile(self.path)

    @contextmanager
    def stream(self) -> Iterator[Any]:
        """The content from its start, decompressed."""
        compression = compression_of(self.member or self.path)
        with ExitStack() as stack:
            stream = stack.enter_context(self.open())
            if self.member:
                stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self.member))
            if compression == "xz":
                stream = stack.enter_context(lzma.open(stream))
            codec = None if compression in ("xz", "zip") else compression
            yield pa.input_stream(stream, compression=codec, buffer_size=1 << 20)

    def unpacked(self, scratch: Path) -> "InputFile":
        """A plain local copy, for a reader that has to seek."""
        copy = scratch / secrets.token_hex(8)
        with writing(copy):
            scratch.mkdir(parents=True, exist_ok=True)
        with self.stream() as stream, copy.open("wb") as file:
            for block in iter(lambda: stream.read(1 << 20), b""):
                with writing(copy):
                    file.write(block)
        return InputFile(str(copy), local_stamp(str(copy)), self.shown)

    def encoding(self, rows: int | None = None) -> str:
        """Judged where the text first leaves ASCII. With `rows`, only so far as that many may reach."""
        with self.stream() as stream:
            sample = b""
            for block in islice(iter(lambda: stream.read(_BLOCK), b""), rows and 256 + rows):
                sample = sample[-_BLOCK:] + block
                if not is_plain(block):
                    break
            return encoding_of(sample + stream.read(_BLOCK))

    @contextmanager
    def reading(self, kind: str) -> Iterator[None]:
        """A file that is being rewritten fails in arbitrary ways, so a change is reported ahead of them."""
        try:
            yield
        except BatchgenError:
            self.check_unchanged()
            raise
        except _FAILURES as error:
            self.check_unchanged()
            raise self.failure(error, kind) from error
        self.check_unchanged()

    def check_unchanged(self) -> None:
        try:
            now = (
                remote_stamp(self.remote.get_file_info(self.path)) if self.remote else local_stamp(self.path)
            )
        except FileNotFoundError:
            now = None
        except OSError as error:
            raise self.failure(error, "a file") from error
        if now != self.stamp:
            raise BatchgenError(
                f"The input {self.name} {'changed' if now else 'vanished'} during the run."
                " Run again; finished answers are kept."
            )

    def failure(self, error: Exception, kind: str) -> BatchgenError:
        """What to tell the user when reading this file as `kind` raised `error`."""
        if self.remote and "AWS Error" in str(error):
            return remote_error("read", self.name, error)
        if isinstance(error, OSError) and error.errno:
            blame = JobError if isinstance(error, PermissionError | FileNotFoundError) else BatchgenError
            return blame(f"Cannot read {self.name}: {os.strerror(error.errno)}.")
        return JobError(
            f"Cannot read {self.name} as {kind}: {str(error).strip().rstrip('.')}."
            " Check that the file is complete, and that its name or `format` is right."
        )


def local_stamp(path: str) -> str:
    # The time of the last status change also catches a copy that kept its modification time.
    status = os.stat(path)  # noqa: PTH116
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def remote_stamp(info: Any) -> str | None:
    # Listings give fractions of a second, which a look-up of one object does not.
    return f"{info.size}:{info.mtime_ns // 10**9}" if info.is_file else None
