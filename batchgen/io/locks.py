"""Locks that the operating system releases when their holder dies, and the spill folders they guard."""

import fcntl
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from batchgen.errors import Unfinished
from batchgen.io.disk import read_json, remove, write_json, writing


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether the lock was free, and holds it for the block if it was."""
    lock = FileLock(path, thread_local=False)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def exclusive(path: Path, what: str) -> Iterator[None]:
    """Holds the lock, or raises Unfinished at once with the name of the process that does."""
    card = path.with_suffix(".holder")
    with try_lock(path) as held:
        if not held:
            raise Unfinished(f"{what} is in use by {_holder(card)}. Run again when it has finished.")
        since = datetime.now().astimezone().isoformat(sep=" ", timespec="seconds")
        write_json(card, {"pid": os.getpid(), "host": socket.gethostname(), "since": since})
        try:
            yield
        finally:
            remove(card)


def _holder(card: Path) -> str:
    holder = read_json(card)
    if holder is None:
        return "another batchgen process, which is just starting"
    return f"batchgen process {holder.get('pid')} on {holder.get('host')}, since {holder.get('since')}"


@contextmanager
def shared(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """A lock that any number may hold, but not beside `unshared`. Where none can be had, it does without."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = _open(path, os.O_RDONLY, stack)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


@contextmanager
def unshared(path: Path, refusal: str) -> Iterator[None]:
    """Holds the lock of `shared` alone, or raises Unfinished at once."""
    with ExitStack() as stack:
        with writing(path):
            try:
                fcntl.flock(_open(path, os.O_RDWR, stack), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Unfinished(refusal) from None
        yield


def _open(path: Path, access: int, stack: ExitStack) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, access | os.O_CREAT, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor


@contextmanager
def private_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent` for the length of the block. Sweeps those whose owners died."""
    folder = parent / f"{os.getpid()}-{secrets.token_hex(4)}"
    lock = folder.with_suffix(".lock")
    try:
        # The lock comes before the folder, so a folder whose lock is free has no owner.
        with try_lock(lock):
            with writing(folder):
                folder.mkdir(mode=0o700)
                others = [other for other in parent.iterdir() if other != folder and other.is_dir()]
            try:
                for other in others:
                    _sweep(other)
                yield folder
            finally:
                remove(folder)
    finally:
        remove(lock)


def _sweep(folder: Path) -> None:
    lock = folder.with_suffix(".lock")
    if lock.exists() and not os.access(lock, os.W_OK):
        return  # another user's
    with try_lock(lock) as abandoned:
        if abandoned:
            remove(folder)
            remove(lock)
