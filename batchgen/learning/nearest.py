"""Finds each text's most similar among many, exactly, so that a result changes only with those texts."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from batchgen.errors import require_extra
from batchgen.learning.embedder import Embedder, Vectors, digest
from batchgen.store.arrays import ArrayStore

_BLOCK_TEXTS = 1 << 15  # are held as float32 at a time
_STORED_FROM = 50_000  # texts; among fewer, searching again is quicker than it is worth keeping the results
_CHUNK_QUERIES = 1024


class Search:
    """Of two that are equally near, the earlier of `texts` comes first."""

    def __init__(self, texts: Sequence[str], count: int, embedder: Embedder) -> None:
        require_extra("learn", "faiss")
        self._texts = texts
        self._count = min(count, len(texts))
        self._embedder = embedder

    def nearest(self, queries: Sequence[str]) -> NDArray[np.int32]:
        """For each, positions in `texts`, the nearest first."""
        with self._embedder.lock:
            if len(self._texts) < _STORED_FROM:
                return self._search(queries)
            keys = [digest(query) for query in queries]
            return self._results.get(keys, lambda some: self._search([queries[each] for each in some]))

    @cached_property
    def _vectors(self) -> Vectors:
        return self._embedder.embed(self._texts)

    @cached_property
    def _results(self) -> ArrayStore:
        name = hashlib.sha256(b"".join(map(digest, self._texts))).hexdigest()[:32]
        return ArrayStore(self._embedder.folders(f"nearest-{self._count}-{name}"), np.int32, _CHUNK_QUERIES)

    def _search(self, queries: Sequence[str]) -> NDArray[np.int32]:
        asked = self._embedder.embed(queries).astype(np.float32)
        pieces = np.array_split(asked, -(-len(asked) // _CHUNK_QUERIES))
        return np.concatenate([self._nearest(piece) for piece in pieces]).astype(np.int32)

    def _nearest(self, asked: NDArray[np.float32]) -> NDArray[np.int64]:
        products: NDArray[np.float32] = np.empty((len(asked), 0), np.float32)
        positions: NDArray[np.int64] = np.empty((len(asked), 0), np.int64)
        for start in range(0, len(self._texts), _BLOCK_TEXTS):
            self._embedder.watch()
            block = self._vectors[start : start + _BLOCK_TEXTS].astype(np.float32)
            own, found = _greatest_products(asked, block, self._count)
            products, positions = np.hstack([products, own]), np.hstack([positions, start + found])
            best = np.lexsort((positions, -products))[:, : self._count]
            products, positions = (
                np.take_along_axis(products, best, 1),
                np.take_along_axis(positions, best, 1),
            )
        return positions


def _greatest_products(
    asked: NDArray[np.float32], block: NDArray[np.float32], count: int
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """At least `count` for each, and all that equal the last of those, among which faiss would choose any."""
    import faiss

    width = 2 * count
    while True:
        products, found = faiss.knn(asked, block, min(width, len(block)), faiss.METRIC_INNER_PRODUCT)
        if width >= len(block) or (products[:, -1] < products[:, count - 1]).all():
            return products, found
        width *= 4
