"""One input file, local or remote, as it was when it was found."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from batchgen.errors import BatchgenError, JobError
from batchgen.io.formats import compression_of
from batchgen.io.remote import SCHEME, remote_error
from batchgen.text.encoding import encoding_of, is_plain

_BLOCK = 1 << 16


@dataclass(frozen=True)
class InputFile:
    path: str
    stamp: str
    shown: str
    """The path as the job would write it, which holds the Hive partitions."""
    remote: Any = field(default=None, compare=False)
    """The pyarrow file system, for a file that is not local."""

    @property
    def name(self) -> str:
        return SCHEME + self.path if self.remote else self.path

    def open(self) -> pa.NativeFile:
        return self.remote.open_input_file(self.path) if self.remote else pa.OSFile(self.path)

    def stream(self) -> pa.NativeFile:
        """The content from its start, decompressed."""
        return pa.input_stream(self.open(), compression=compression_of(self.path), buffer_size=1 << 20)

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
        except (OSError, UnicodeError, pa.ArrowException) as error:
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
