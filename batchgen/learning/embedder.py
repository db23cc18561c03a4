"""Turns texts into vectors with the job's `embedder`, and keeps them in its state."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from batchgen.errors import JobError, require_extra
from batchgen.job.spec import Job
from batchgen.model.checkpoint import Checkpoint, cached_digest, find_named
from batchgen.model.pinning import pin_revision, pinned_revision
from batchgen.store.answers import AnswerStore
from batchgen.store.arrays import ArrayStore

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

log = logging.getLogger(__name__)

# Vectors are whole numbers, of this length. Every partial sum of a product of two is then below 2**24, and so
# exact in float32: similarities do not depend on the processor, or on which rows are searched together.
LENGTH = 4000
_CHUNK_TEXTS = 2048
_MOST_CHARACTERS = 1 << 15  # beyond any embedder's context, so the rest would be tokenized for nothing
_REPORT_SECONDS = 10.0

Vectors = NDArray[np.int16]


class Embedder:
    """It finds what `store` holds, and adds to it unless it is given a `spill` folder to use instead."""

    def __init__(self, job: Job, store: AnswerStore | None, spill: Path | None = None) -> None:
        self.watch: Callable[[], None] = lambda: None  # called between chunks, and may raise to stop
        self.lock = threading.Lock()  # for callers on several threads
        self._job = job
        self._store = store
        self._spill = spill
        self._count, self._reported = 0, time.monotonic()

    def embed(self, texts: Sequence[str]) -> Vectors:
        """The model is loaded only for a text that has no stored vector."""
        keys = [digest(text) for text in texts]
        return self._vectors.get(keys, lambda positions: self._compute([texts[each] for each in positions]))

    def folders(self, name: str) -> list[Path]:
        """Where arrays are kept that depend on this embedder."""
        roots = filter(None, [self._store.folder if self._store else None, self._spill])
        return [root / "embeddings" / self.identity / name for root in roots]

    @cached_property
    def identity(self) -> str:
        found = self._checkpoint
        if found.commit:
            return digest(f"{found.name}@{found.commit}").hex()
        files = [file.relative_to(found.folder) for file in sorted(found.folder.rglob("*")) if file.is_file()]
        shown = (file for file in files if not str(file).startswith("."))
        return digest(json.dumps([(str(file), cached_digest(found.folder / file)) for file in shown])).hex()

    @cached_property
    def _vectors(self) -> ArrayStore:
        return ArrayStore(self.folders("vectors"), np.int16, _CHUNK_TEXTS)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        job = self._job
        with job.blame("embedder"):
            found = find_named(job.embedder, job.base, pinned_revision(self._store, job.embedder), "embedder")
        if self._store and not self._spill:
            pin_revision(self._store, job.embedder, found)
        return found

    @cached_property
    def _model(self) -> "SentenceTransformer":
        found = self._checkpoint
        with self._job.blame("embedder"), found.stamps.unchanged():
            require_extra("learn", "sentence_transformers")
            from sentence_transformers import SentenceTransformer
            from transformers.utils import logging as their_logging

            their_logging.disable_progress_bar()
            device = None if self._job.engine.device == "auto" else self._job.engine.device
            try:
                name = found.name if found.commit else str(found.folder)
                model: SentenceTransformer = SentenceTransformer(name, revision=found.commit, device=device)
            except (OSError, ValueError) as error:
                raise JobError(f"cannot load {found.name} as a sentence embedder: {error}") from error
        return model

    def _compute(self, texts: Sequence[str]) -> Vectors:
        self.watch()
        if time.monotonic() - self._reported > _REPORT_SECONDS:
            log.info("Embedding: %s texts so far", f"{self._count:,}")
            self._reported = time.monotonic()
        self._count += len(texts)
        starts = [text[:_MOST_CHARACTERS] for text in texts]
        units = self._model.encode(starts, batch_size=64, normalize_embeddings=True, show_progress_bar=False)
        return np.rint(np.asarray(units, np.float32) * LENGTH).astype(np.int16)


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()[:16]
