"""One step's tokens, in the form that a model and its kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.scheduler import Step


@dataclass(frozen=True)
class Batch:
    """Chunks of many sequences laid end to end, with no padding. Every tensor is int32."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    owners: Tensor  # [T], each token's row of `page_tables`
    page_tables: Tensor  # [sequences, most pages]; entries past a sequence's end are never read
    copies: Tensor  # [C, 3]: source page, target page, tokens. Made in order, after this step's writes
    choosers: Tensor  # [N], the tokens whose logits are needed, ascending
    spans: Tensor = field(default_factory=lambda: _ints([]).view(0, 4))  # [S, 4], each a `scheduler.Span`
    # Empty unless layers with a window have pages of their own, which further rows of `page_tables` list.
    window_owners: Tensor = field(default_factory=lambda: _ints([]))
    window_copies: Tensor = field(default_factory=lambda: _ints([]).view(0, 3))

    @classmethod
    def of(cls, step: Step) -> "Batch":
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        choosers: list[int] = []
        tables = np.zeros((len(step.chunks), max(len(c.sequence.table) for c in step.chunks)), np.int32)
        for owner, chunk in enumerate(step.chunks):
            sequence, draft = chunk.sequence, chunk.draft
            if chunk.chooses:  # a choice is made from the state of the token before it
                before_output = len(tokens) - chunk.start + len(sequence.request.prompt) - 1
                choosers += [before_output + choice.position for choice in (sequence.choice, *draft.choices)]
            tokens += sequence.tokens[chunk.start : chunk.stop]
            tokens += draft.tokens
            positions += range(chunk.start, chunk.stop + len(draft.tokens))
            owners += [owner] * (len(tokens) - len(owners))
            tables[owner, : len(sequence.table)] = [page.number for page in sequence.table]
        copies = [n for copy in step.copies for n in (copy.source.number, copy.target.number, copy.count)]
        return cls(
            _ints(tokens),
            _ints(positions),
            _ints(owners),
            torch.from_numpy(tables),
            _ints(copies).view(-1, 3),
            _ints(choosers),
            _ints([number for span in step.spans for number in span]).view(-1, 4),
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


def _ints(values: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))
