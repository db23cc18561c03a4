"""Sets of 16-byte keys as sorted NumPy arrays."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Keys = NDArray[np.bytes_]
Mask = NDArray[np.bool_]

KEY = np.dtype("S16")


def as_keys(column: pa.Array) -> Keys:
    """A view of an Arrow column of keys that holds no NULL."""
    if not len(column):
        return np.empty(0, KEY)
    return np.frombuffer(column.buffers()[1], KEY, len(column), KEY.itemsize * column.offset)


def distinct_keys(columns: Iterable[Keys], at_most: int) -> Keys:
    """Sorted. `at_most` bounds the number of keys in `columns`, repeats included."""
    keys, count = np.empty(at_most, KEY), 0
    for column in columns:
        keys[count : count + len(column)] = column
        count += len(column)
    # Sorting one first byte at a time stays in the cache, and lets a signal handler run in between.
    first_bytes = keys[:count].view(np.uint8)[:: KEY.itemsize].copy()
    keys = keys[np.argsort(first_bytes, kind="stable")]
    for bucket in np.split(keys, np.cumsum(np.bincount(first_bytes))):
        bucket.sort()
    is_first = np.ones(count, np.bool_)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys if is_first.all() else keys[is_first]


def find(ordered: Keys, wanted: Keys) -> tuple[Mask, NDArray[np.intp]]:
    """Which of `wanted` are in `ordered`, and the positions there of those that are."""
    if not len(ordered):
        return np.zeros(len(wanted), np.bool_), np.empty(0, np.intp)
    positions = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    found = ordered[positions] == wanted
    return found, positions[found]
