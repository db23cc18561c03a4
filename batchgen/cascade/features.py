"""What a student sees of a text: hashed word and character n-grams, and perhaps its embedding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.preprocessing import normalize

from batchgen.learning.embedder import LENGTH, Embedder

Matrix = Any  # a SciPy sparse matrix, with a row for each text

WIDTH = 1 << 20  # of each kind of n-gram
MOST_CHARACTERS = 4000  # of a longer text, the start and the end are read
_MOST_COLUMNS = 100_000
_HASHING = {"n_features": WIDTH, "alternate_sign": False, "norm": None, "dtype": np.float32}


@dataclass(frozen=True, eq=False)
class Texts:
    """Each kind of feature is computed when it is first needed."""

    texts: Sequence[str]
    embedder: Embedder

    @cached_property
    def counts(self) -> Matrix:
        """Words and pairs of words, then runs of characters within words."""
        words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **_HASHING)
        # Words repeat, so each distinct one is cut into its characters only once.
        splitter = CountVectorizer(analyzer=lambda text: text.lower().split() or [""], dtype=np.float32)
        occurrences = splitter.fit_transform(self.texts)
        runs = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **_HASHING)
        characters = occurrences @ runs.transform(sorted(splitter.vocabulary_))
        return sparse.hstack([words.transform(self.texts), characters], "csr").sorted_indices()

    @cached_property
    def vectors(self) -> Matrix:
        return sparse.csr_matrix(self.embedder.embed(self.texts).astype(np.float32) / LENGTH)

    def matrix(self, columns: NDArray[np.int32], idf: NDArray[np.float32], *, embedded: bool) -> Matrix:
        """TF-IDF of the n-grams in `columns`. Each kind of feature has the same length."""
        weighted = self.counts[:, columns]
        weighted.data = (1 + np.log(weighted.data)) * idf[weighted.indices]
        words = int(np.searchsorted(columns, WIDTH))
        kinds = [normalize(kind) for kind in (weighted[:, :words], weighted[:, words:]) if kind.shape[1]]
        kinds += [self.vectors] if embedded else []
        return sparse.hstack(kinds, "csr") / np.float32(np.sqrt(len(kinds)))

    def novelty(self, columns: NDArray[np.int32]) -> NDArray[np.float64]:
        """Of each text's n-grams, the share that is not in `columns`."""
        known: NDArray[np.int32] = self.counts[:, columns].getnnz(axis=1)
        return np.asarray(1 - known / np.maximum(self.counts.getnnz(axis=1), 1))

    def vocabulary(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The commonest n-grams, and their inverse document frequencies."""
        columns, texts = np.unique(np.append(self.counts.indices, 0), return_counts=True)
        kept = np.sort(np.argsort(-texts, kind="stable")[:_MOST_COLUMNS])
        # What every text has, such as the template's own words, weighs next to nothing.
        idf = np.log((2 + len(self.texts)) / texts[kept])
        return columns[kept].astype(np.int32), (idf + np.minimum(idf, 1)).astype(np.float32)


def fixed_ends(texts: Sequence[str]) -> tuple[str, str]:
    """The whole words with which all of them start, and end: the prompt's own."""
    start, end = commonprefix(list(texts)), commonprefix([text[::-1] for text in texts])  # noqa: RUF071
    start, end = (found[0] if (found := re.match(r"(?s).*\s", each)) else "" for each in (start, end))
    return start, end[::-1]


def trimmed(text: str, ends: Sequence[str]) -> str:
    text, half = text.removeprefix(ends[0]).removesuffix(ends[1]), MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} {text[-half:]}"
