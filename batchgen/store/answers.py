"""The answer store: finished answers by content key, shared by runs and safe against a crash."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from batchgen.errors import BatchgenError, JobError
from batchgen.io.batches import bounded
from batchgen.io.disk import TEMPORARY_SUFFIX, read_json, sync, write_json, writing
from batchgen.io.locks import exclusive, private_folder, try_lock
from batchgen.store.keys import Keys, as_keys
from batchgen.store.segments import (
    NOWHERE,
    SCHEMA,
    TRANSIENT,
    Segment,
    SegmentIndex,
    latest_places,
    list_segments,
    rewrite,
    segment_names,
    stored_keys,
    write_segment,
)
from batchgen.version import __version__

log = logging.getLogger(__name__)

FORMAT = 1
SMALL_BYTES = 4 << 20
MERGED_BYTES = 16 << 20
# With fewer small segments than this, merging would rewrite megabytes on every run to save nothing.
MERGE_AT = 8
_ABANDONED_SECONDS = 3600

T = TypeVar("T")


@dataclass(frozen=True)
class StoredAnswer:
    key: bytes
    status: str
    text: str | None
    error: str | None
    filled: tuple[str, ...]
    thinking: str | None
    transient: bool = False
    """A failure that may not repeat: this run publishes it, and the next one tries again."""
    confidence: Sequence[float | None] | None = None
    """With `confidence: true`, one probability for each field."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    rejected: str | None = None
    """The last attempt, in an error that a check caused."""

    @classmethod
    def failure(cls, key: bytes, reason: str, *, transient: bool = False) -> "StoredAnswer":
        return cls(key, "error", None, reason, (), None, transient)


def as_batch(answers: Collection[StoredAnswer], written: int = 0) -> pa.RecordBatch:
    """In the columns of a segment."""
    columns = {each.name: [getattr(answer, each.name) for answer in answers] for each in fields(StoredAnswer)}
    columns |= {TRANSIENT: columns.pop("transient"), "written": [written] * len(answers)}
    return pa.RecordBatch.from_pydict(columns, SCHEMA)


@dataclass(frozen=True)
class StoreStats:
    answers: int
    segments: int
    bytes: int


class AnswerStore:
    """Any number of processes may read and add at once. Nothing is created before the first write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._answers = self.folder / "answers"
        self._maintenance = self.folder / "maintenance.lock"
        self._intact: dict[Segment, bool] = {}
        self._indexes: dict[Segment, SegmentIndex] = {}
        self._check_format()

    def add(self, answers: Sequence[StoredAnswer]) -> None:
        """Stores the answers as one segment, which is on the disk when this returns."""
        latest = {answer.key: answer for answer in answers}.values()
        if not latest:
            return
        with writing(self._answers):
            self._create()
            written = self.now()
            batches = bounded([as_batch(latest, written)])
            self._intact[write_segment(self._answers, written, SCHEMA, batches)] = True

    def now(self) -> int:
        """Later than all that is stored, even if the clock was set back."""
        newest = max(segment_names(self._answers), default=None)
        return max(time.time_ns(), Segment(self._answers / newest).written + 1 if newest else 0)

    def lookup(self, keys: Sequence[bytes]) -> dict[bytes, StoredAnswer]:
        """The latest answer for each key that has one, transient failures included."""
        wanted = as_keys(pa.array(set(keys), pa.binary(16)))

        def find(segments: Sequence[Segment]) -> list[dict[str, Any]]:
            batches = (batch for index in self._index(segments) for batch in index.rows(wanted))
            return [row for batch in batches for row in batch.to_pylist()]

        found = {}
        for row in sorted(self.read(find), key=lambda row: row["written"]):
            del row["written"]
            row |= {"filled": tuple(row["filled"]), "transient": row.pop(TRANSIENT)}
            found[row["key"]] = StoredAnswer(**row)
        return found

    def stats(self) -> StoreStats:
        def count(segments: Sequence[Segment]) -> StoreStats:
            size = sum(segment.path.stat().st_size for segment in segments)
            return StoreStats(len(stored_keys(segments)), len(segments), size)

        return self.read(count)

    def read(self, reader: Callable[[Sequence[Segment]], T]) -> T:
        """Calls `reader` with the intact segments, and again if another process merged some away."""
        while True:
            segments: list[Segment] = []
            try:
                segments = list_segments(self._answers)
                return reader([segment for segment in segments if self._is_intact(segment)])
            except Exception as error:
                if not all(segment.path.exists() for segment in segments):
                    continue
                if isinstance(error, OSError | pa.ArrowException):
                    raise BatchgenError(f"Cannot read the answers in {self.folder}: {error}") from error
                raise

    def verify(self) -> None:
        """Moves damaged segments to `damaged/`, so that their rows are generated again."""
        self._intact.clear()
        self.read(len)
        for segment in [segment for segment, intact in self._intact.items() if not intact]:
            aside = self.folder / "damaged" / segment.path.name
            with writing(aside), suppress(FileNotFoundError):
                aside.parent.mkdir(exist_ok=True)
                segment.path.replace(aside)
                log.warning("A damaged file of answers was moved to %s. Its rows will be redone.", aside)

    def compact(self) -> None:
        """Merges small segments, unless they are few or another process is at it."""
        if len(segment_names(self._answers)) < MERGE_AT:
            return
        with try_lock(self._maintenance) as held, writing(self._answers):
            if held:
                self._remove_abandoned()
                for group in self.read(_merge_groups):
                    rewrite(group, np.sort(latest_places(group, stored_keys(group))))

    def retain(self, keys: Keys) -> None:
        """Keeps only the latest answer for each of the sorted `keys`, and answers added meanwhile."""
        if not segment_names(self._answers):
            return
        with exclusive(self._maintenance, f"The state {self.folder}"), writing(self._answers):
            self._remove_abandoned()
            segments, places = self.read(lambda segments: (segments, latest_places(segments, keys)))
            places = np.sort(places[places != NOWHERE])
            end = 0
            for segment in segments:
                start, end = end, end + segment.count()
                first, last = np.searchsorted(places, [start, end])
                if last - first < end - start:
                    rewrite([segment], places[first:last] - start)

    def read_note(self, name: str) -> dict[str, Any] | None:
        return read_json(self._note(name))

    def write_note(self, name: str, value: dict[str, Any]) -> None:
        with writing(self.folder):
            self._create()
        write_json(self._note(name), value)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private spill folder in the state, or in the system's temporary one if that is read-only."""
        existing = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        if os.access(existing, os.W_OK):
            with private_folder(self.folder / "scratch") as folder:
                yield folder
        else:
            with tempfile.TemporaryDirectory(prefix="batchgen-") as name:
                yield Path(name)

    def _note(self, name: str) -> Path:
        return self.folder / "notes" / f"{quote(name, safe='')}.json"

    def _check_format(self) -> bool:
        """Whether the store records its format. Refuses one that this release cannot read."""
        marker = read_json(self.folder / "format.json") or {}
        found = marker.get("format")
        if isinstance(found, int) and found > FORMAT:
            raise JobError(
                f"The state in {self.folder} has format {found}, written by batchgen"
                f" {marker.get('batchgen', 'of a later release')}, and batchgen {__version__} reads"
                f" format {FORMAT}. Upgrade batchgen, or set `state` to another folder."
            )
        return found == FORMAT

    def _create(self) -> None:
        self._answers.mkdir(parents=True, exist_ok=True)
        if not self._check_format():
            write_json(self.folder / "format.json", {"format": FORMAT, "batchgen": __version__})
            sync(self.folder.parent)

    def _is_intact(self, segment: Segment) -> bool:
        if segment not in self._intact:
            self._intact[segment] = segment.is_intact()
        return self._intact[segment]

    def _index(self, segments: Sequence[Segment]) -> list[SegmentIndex]:
        indexes = {segment: self._indexes.get(segment) or SegmentIndex(segment) for segment in segments}
        self._indexes = indexes
        return list(indexes.values())

    def _remove_abandoned(self) -> None:
        # A live writer renames its file within seconds, and holds no lock that could be asked.
        for path in self.folder.glob(f"*/.*{TEMPORARY_SUFFIX}"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


def _merge_groups(segments: Sequence[Segment]) -> list[list[Segment]]:
    small = [(s, size) for s in segments if (size := s.path.stat().st_size) < SMALL_BYTES]
    if len(small) < MERGE_AT:
        return []
    groups: list[list[Segment]] = []
    total = MERGED_BYTES
    for segment, size in small:
        if total >= MERGED_BYTES:
            groups.append([])
            total = 0
        groups[-1].append(segment)
        total += size
    return [group for group in groups if len(group) > 1]
