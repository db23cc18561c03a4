"""Tells whether the files of a model's folder are still those that its identity was taken from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchgen.errors import BatchgenError


class ModelChanged(BatchgenError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"The model's {path} changed while it was in use, and no answer was kept from it since. "
            "Run again, or register the function again, to use the model as it is now."
        )


class _Stamp(NamedTuple):
    path: Path
    inode: int
    content: tuple[int, int]  # the size, and the time of the last write
    changed: int  # a time that no program can set


@dataclass(frozen=True)
class Stamps:
    """Of the files in `folder` that match `patterns`. With none, it vouches for anything."""

    folder: Path = Path()
    patterns: tuple[str, ...] = ()
    files: frozenset[_Stamp] = frozenset()

    @classmethod
    def of(cls, folder: Path, patterns: tuple[str, ...]) -> "Stamps":
        paths = (path for pattern in patterns for path in folder.glob(pattern))
        return cls(folder, patterns, frozenset(_stamps(paths)))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For a block that reads the files. A change is also the likelier cause of its own failure."""
        self._check()
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def check_not_overwritten(self) -> None:
        """Loaded weights may be views of their files. Replacing a file whole does not touch those."""
        weights = {each.path: each for each in self.files if each.path.suffix == ".safetensors"}
        for now in _stamps(weights):
            if now.inode == weights[now.path].inode and now.content != weights[now.path].content:
                raise ModelChanged(now.path)

    def _check(self) -> None:
        if changed := self.files ^ Stamps.of(self.folder, self.patterns).files:
            raise ModelChanged(min(changed).path)


def _stamps(paths: Iterable[Path]) -> Iterator[_Stamp]:
    for path in paths:
        try:
            found = path.stat()
        except OSError:
            continue
        yield _Stamp(path, found.st_ino, (found.st_size, found.st_mtime_ns), found.st_ctime_ns)
