"""An embedder that needs no model: texts are alike when they share words."""

import zlib

import numpy as np

from batchgen.learning.embedder import Embedder


class WordEmbedder:
    """`texts` records all that it has embedded."""

    def __init__(self, monkeypatch, folder):
        self.texts = []
        self.name = str(folder)  # the job's `embedder`
        folder.mkdir(exist_ok=True)
        monkeypatch.setattr(Embedder, "_model", self)

    def encode(self, texts, **options):
        self.texts += texts
        vectors = np.full((len(texts), 256), 1e-3)
        for vector, text in zip(vectors, texts, strict=True):
            for word in text.split():
                vector[zlib.crc32(word.encode()) % 256] += 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
