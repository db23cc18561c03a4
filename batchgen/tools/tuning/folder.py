"""The adapter's folder, which appears whole or not at all, and the unfinished work beside it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from batchgen.errors import JobError
from batchgen.io.disk import commit, read_json, remove, remove_leftovers, sync, write_json, writing
from batchgen.io.locks import exclusive
from batchgen.model.checkpoint import cached_digest
from batchgen.questions.tuned import TUNING_RECORD

log = logging.getLogger(__name__)


class AdapterFolder:
    """`fingerprint` stands for all that decides the adapter and its scores."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path = path
        self._fingerprint = fingerprint
        self._work = path.parent / f".{path.name}.tuning"
        self._own = self._work / fingerprint
        self.state = self._work / "state"  # of the held-out rows
        self.checkpoint = self._own / "checkpoint.pt"
        self.draft = self._own / "adapter"  # exists once training is over

    def finished(self) -> dict[str, Any] | None:
        """The result of the same tuning, if the folder holds its adapter."""
        record = self._record()
        return dict(record["result"]) if record.get("fingerprint") == self._fingerprint else None

    def refuse_other_content(self) -> None:
        """An earlier adapter from `tune`, with nothing changed or added, is all that may be replaced."""
        if self.path.exists() and not self.path.is_dir():
            raise JobError(f"{self.path} is a file, and an adapter is a folder. Name another with --adapter.")
        if self.path.is_mount():
            raise JobError(f"{self.path} is a mount point, which cannot be replaced. Name a folder in it.")
        own = [TUNING_RECORD, *record["files"]] if (record := self._record()) else []
        if others := sorted(each.name for each in self.path.glob("*") if each.name not in own):
            raise JobError(
                f"{self.path} holds {others[0]}, and is not a folder as `tune` left it, so it will not be "
                "replaced. Name a new or empty folder with --adapter."
            )

    @contextmanager
    def working(self) -> Iterator[None]:
        with exclusive(self._work / "lock", str(self.path)):
            if not self._own.exists() and any(self._work.glob(f"*/{self.checkpoint.name}")):
                log.warning("The stopped tuning had other labels, job or settings, so this one starts over.")
            with writing(self._own):
                self._own.mkdir(exist_ok=True)
            remove_leftovers(self.checkpoint)
            yield

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yields a folder to save the adapter in, which becomes `draft`."""
        unfinished = self.draft.with_suffix(".unfinished")
        remove(unfinished)
        with writing(unfinished):
            yield unfinished
            for file in unfinished.iterdir():
                sync(file)
            commit(unfinished, self.draft)

    def publish(self, record: Mapping[str, Any]) -> None:
        files = {each.name: cached_digest(each) for each in sorted(self.draft.glob("adapter_*"))}
        write_json(self.draft / TUNING_RECORD, {**record, "fingerprint": self._fingerprint, "files": files})
        self.refuse_other_content()
        with writing(self.path):
            if self.path.exists():
                remove(earlier := self._own / "earlier")
                self.path.rename(earlier)
            commit(self.draft, self.path)
        remove(self._work)

    def _record(self) -> dict[str, Any]:
        """Empty unless the files that it lists are as they were written."""
        record = read_json(self.path / TUNING_RECORD) or {}
        if not all(isinstance(record.get(key), dict) for key in ("files", "result")):
            return {}
        files = {self.path / name: digest for name, digest in record["files"].items()}
        is_intact = all(file.is_file() and cached_digest(file) == digest for file, digest in files.items())
        return record if is_intact else {}
