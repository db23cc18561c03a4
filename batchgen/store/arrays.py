"""Arrays by key, such as embeddings, in segments of their own. Any of them can be computed again."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from batchgen.io.disk import writing
from batchgen.store.keys import KEY, Keys, as_keys, find
from batchgen.store.segments import Places, Segment, list_segments, rows_at, scan, write_segment

_SCHEMA = pa.schema([("key", pa.binary(16)), ("values", pa.large_binary())])


class ArrayStore:
    """It reads every one of `folders` and adds to the last. All its arrays have one type and length."""

    def __init__(self, folders: Sequence[Path], dtype: DTypeLike, chunk: int) -> None:
        self._folders = folders
        self._dtype = dtype
        self._chunk = chunk  # how many are computed between two saves
        self._keys: Keys = np.empty(0, KEY)  # sorted
        self._places: Places = np.empty(0, np.int64)
        self._count = 0

    def get(self, keys: Sequence[bytes], compute: Callable[[NDArray[np.intp]], NDArray[Any]]) -> NDArray[Any]:
        """A row for each key. `compute` gets the positions in `keys` of some that are not stored."""
        wanted, first, inverse = np.unique(np.array(keys, KEY), return_index=True, return_inverse=True)
        segments = self._segments
        missing = np.sort(first[~find(self._keys, wanted)[0]])
        for start in range(0, len(missing), self._chunk):
            some = missing[start : start + self._chunk]
            values = [row.tobytes() for row in compute(some).astype(self._dtype)]
            batch = pa.record_batch([[keys[position] for position in some], values], schema=_SCHEMA)
            with writing(self._folders[-1]):
                self._folders[-1].mkdir(parents=True, exist_ok=True)
                segments.append(write_segment(self._folders[-1], time.time_ns(), _SCHEMA, [batch]))
            self._index(as_keys(batch["key"]))
        return self._read(self._places[find(self._keys, wanted)[1]][inverse])

    @cached_property
    def _segments(self) -> list[Segment]:
        segments = [each for folder in self._folders for each in list_segments(folder) if each.is_intact()]
        self._index(
            np.concatenate([self._keys, *(as_keys(batch["key"]) for batch in scan(segments, ["key"]))])
        )
        return segments

    def _index(self, keys: Keys) -> None:
        """Those of the next rows."""
        order = np.argsort(keys)
        before = np.searchsorted(self._keys, keys[order])
        self._keys = np.insert(self._keys, before, keys[order])
        self._places = np.insert(self._places, before, self._count + order)
        self._count += len(keys)

    def _read(self, places: Places) -> NDArray[Any]:
        order, found, done = np.argsort(places), np.empty((len(places), 0), self._dtype), 0
        for batch in rows_at(self._segments, places[order], ["values"]):
            rows = np.frombuffer(b"".join(batch["values"].to_pylist()), self._dtype).reshape(
                batch.num_rows, -1
            )
            found = found if done else np.empty((len(places), rows.shape[1]), self._dtype)
            found[order[done : done + len(rows)]] = rows
            done += len(rows)
        return found
