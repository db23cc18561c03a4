"""One step's tokens, in the form that a model and its kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from batchgen.engine.pages import PAGE_SIZE, Table
from batchgen.engine.scheduler import Chunk, Step

_NO_SPANS, _NO_OWNERS, _NO_COPIES = (torch.empty(0, *row, dtype=torch.int32) for row in ([4], [], [3]))


@dataclass(frozen=True)
class Batch:
    """Chunks of many sequences laid end to end, with no padding. Every tensor is int32."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    owners: Tensor  # [T], each token's row of `page_tables`
    page_tables: Tensor  # [sequences, most pages]; entries past a sequence's end are never read
    copies: Tensor  # [C, 3]: source page, target page, tokens. Made in order, after this step's writes
    choosers: Tensor  # [N], the tokens whose logits are needed, ascending
    spans: Tensor = _NO_SPANS  # [S, 4], each a `scheduler.StateSpan`
    # Empty unless layers with a window have pages of their own, which further rows of `page_tables` list.
    window_owners: Tensor = _NO_OWNERS
    window_copies: Tensor = _NO_COPIES

    @classmethod
    def of(cls, step: Step) -> "Batch":
        chunks = step.chunks
        pieces = [chunk.sequence.tokens[chunk.start : chunk.stop] for chunk in chunks]
        if step.drafted:
            for piece, chunk in zip(pieces, chunks, strict=True):
                piece.extend(chunk.draft.tokens)
        sizes, starts = np.array([*map(len, pieces)]), np.array([chunk.start for chunk in chunks])
        ends = sizes.cumsum()
        owners = np.arange(len(chunks)).repeat(sizes)
        positions = np.arange(len(owners)) + (starts + sizes - ends)[owners]
        choosers = _drafted_choosers(chunks, ends) if step.drafted else ends[[c.chooses for c in chunks]] - 1

        tables = _padded([chunk.sequence.table for chunk in chunks])
        copies, own = np.array([*chain(*step.copies)], np.int32).reshape(-1, 3), {}
        if step.twins is not None:
            # A page behind the window may have no twin. Kernels may still load it, to give it no weight, so
            # the sequence's last whole page stands in for it: one that was never written may hold NaN.
            twins = step.twins[tables]
            whole = twins[np.arange(len(chunks)), np.maximum(starts // PAGE_SIZE - 1, 0)]
            tables = np.concatenate([tables, np.where(twins < 0, whole[:, None], twins)])
            window_copies = np.column_stack([step.twins[copies[:, :2]], copies[:, 2]])
            own = {"window_owners": _ints(owners + len(chunks)), "window_copies": _ints(window_copies)}
        return cls(
            _ints(np.frombuffer(b"".join(pieces), np.uint32)),
            _ints(positions),
            _ints(owners),
            _ints(tables),
            _ints(copies),
            _ints(choosers),
            _ints(np.array(step.spans, np.int32).reshape(-1, 4)),
            **own,
        )

    def for_layer(self, window: int | None) -> Self:
        """As a layer with this window sees it."""
        if window is None or not len(self.window_owners):
            return self
        return replace(self, owners=self.window_owners, copies=self.window_copies)

    def to(self, device: torch.device) -> "Batch":
        """The same tensors if they are there already, as a captured CUDA graph's are."""
        if self.tokens.device == device:
            return self
        moved = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)


def _drafted_choosers(chunks: Sequence[Chunk], ends: NDArray[np.intp]) -> list[int]:
    """A choice is made from the state of the token before it."""
    choosers = []
    for chunk, end in zip(chunks, ends.tolist(), strict=True):
        if chunk.chooses:
            sequence, draft = chunk.sequence, chunk.draft
            before_output = end - len(draft.tokens) - sequence.num_output - 1
            choosers += [before_output + choice.position for choice in (sequence.choice, *draft.choices)]
    return choosers


def _padded(tables: Sequence[Table]) -> NDArray[np.int32]:
    width = 4 * max(map(len, tables))
    rows = bytearray().join([table.tobytes().ljust(width, b"\0") for table in tables])
    return np.frombuffer(rows, np.int32).reshape(len(tables), -1)


def _ints(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int32))
