"""Writing local files so that a crash leaves the old content or the new, and saying why a write failed."""

import errno
import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from batchgen.errors import BatchgenError

TEMPORARY_SUFFIX = ".batchgen-tmp"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Turns the operating system's refusal into a message that names `target`."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        if error.errno in _NO_ROOM:
            advice = "Free some space and run again; finished answers are kept."
        elif error.errno in (errno.ENOTDIR, errno.EEXIST):
            reason, advice = "a file stands where a folder is needed", "Move it, or choose another path."
        else:
            advice = "Check the path and its permissions, and run again; finished answers are kept."
        raise BatchgenError(f"Cannot write {target}: {reason}. {advice}") from error


def temporary_beside(path: Path) -> Path:
    """A fresh name in the same folder, hidden and with a suffix that no glob for data matches."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")


def remove_leftovers(path: Path) -> None:
    """Removes what killed writers of `path` left. The caller holds the lock on `path`."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.????????{TEMPORARY_SUFFIX}"):
        remove(leftover)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def commit(temporary: Path, path: Path) -> None:
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        yield temporary
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(path, temporary)
        commit(temporary, path)
    finally:
        remove(temporary)


def probe(path: Path) -> None:
    """Fails now if a file could not be made beside `path` later."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        temporary.write_bytes(b"\0")
    finally:
        remove(temporary)


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    with writing(path), replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a JSON file; None when it is missing or holds anything else."""
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def file_stamp(path: Path) -> str | None:
    """Changes when the file is rewritten or replaced; None when there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"
