"""Chooses a step's tokens without bringing a vocabulary of logits to the host.

Where many tokens are allowed, a kernel masks and samples. Where few are, only their logits come back, and
the host picks among them as it does on a CPU.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.kernels.triton.sampling import pick_tokens
from batchgen.engine.request import Decision
from batchgen.engine.sampler import Chosen, FewTokens
from batchgen.engine.sequence import Choice

Logits = Callable[[Tensor, Tensor | None], Tensor]

FULL_HEAD_ROWS = 256  # enough to pay for reading the head's weights, and 256 MB of logits at the most


class Choosing:
    """`arrays` go up with the step, `launch` makes what comes down, and `read` makes sense of that."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = choices
        self._narrow = [row for row, choice in enumerate(choices) if choice.few is not None]
        self._few = FewTokens([choices[row] for row in self._narrow]) if self._narrow else None
        self._wide = [row for row, choice in enumerate(choices) if choice.few is None]
        self._weighs = any(choices[row].weighs_mask for row in self._wide)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {}
        if self._few:
            arrays["narrow"] = np.array(self._narrow, np.int64)
            arrays["union"], arrays["cells"] = self._few.union, self._few.cells
        if wide := [self._choices[row] for row in self._wide]:
            # Rows in the same state of a grammar have the same array, which then goes up once.
            masks = {id(choice.mask): choice.mask for choice in wide}
            numbers = {key: number for number, key in enumerate(masks)}
            arrays["wide"] = np.array(self._wide, np.int64)
            arrays["masks"] = np.stack(list(masks.values())).view(np.int32)
            arrays["mask_rows"] = np.array([numbers[id(choice.mask)] for choice in wide], np.int32)
            arrays["settings"] = np.array([_settings(choice) for choice in wide], np.float32)
        return arrays

    def launch(self, logits: Logits, hidden: Tensor, uploaded: Mapping[str, Tensor]) -> Tensor:
        """Float32: a token and its probability for each wide row, then the logits of the narrow rows.

        If any row's mask is weighed, each wide token's probability among all tokens lies between the two.
        """
        picked = torch.empty(len(self._wide), 2, dtype=torch.float32, device=hidden.device)
        parts = [picked.flatten()]
        for start in range(0, len(self._wide), FULL_HEAD_ROWS):
            some = slice(start, start + FULL_HEAD_ROWS)
            table = logits(hidden[uploaded["wide"][some]], None)
            pick_tokens(
                table,
                uploaded["masks"],
                uploaded["mask_rows"][some],
                uploaded["settings"][some],
                picked[some],
            )
            if self._weighs:
                parts.append(table.softmax(1, torch.float32).gather(1, picked[some, :1].long()).flatten())
        if self._narrow:
            parts.append(logits(hidden[uploaded["narrow"]], uploaded["union"]).flatten()[uploaded["cells"]])
        return torch.cat(parts) if parts[1:] else parts[0]

    def read(self, results: NDArray[np.float32]) -> list[Chosen]:
        chosen: list[Chosen] = [(0, None)] * len(self._choices)
        count = len(self._wide)
        for index, (token, probability) in enumerate(results[: 2 * count].reshape(-1, 2).tolist()):
            choice = self._choices[row := self._wide[index]]
            mass = float(results[2 * count + index]) / max(probability, 1e-38) if choice.weighs_mask else None
            decision = Decision(choice.position, probability, mass=mass) if choice.record else None
            chosen[row] = (None, None) if math.isnan(probability) else (int(token), decision)
        if self._few:
            logits = results[(2 + self._weighs) * count :]
            for row, each in zip(self._narrow, self._few.choose(logits), strict=True):
                chosen[row] = each
        return chosen


def _settings(choice: Choice) -> tuple[float, ...]:
    sampling = choice.sampling
    return sampling.temperature, sampling.top_p, min(sampling.top_k or 0, 2**24), choice.uniform
