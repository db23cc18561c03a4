"""A request while the engine works on it."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.pages import Page
from batchgen.engine.request import Completion, Request

# Up to this many allowed tokens are listed by id, and only their rows of the output head are multiplied.
FEW_TOKENS = 256


class Sequence:
    """A prompt and its answer so far. Unless it is finished, the model's next token is a real choice."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.table: list[Page] = []
        self.num_computed = 0
        self.num_forced = 0
        self.finished = False
        self.mask: NDArray[np.uint32] = np.zeros(0, np.uint32)
        self.few: NDArray[np.intp] | None = None  # the tokens in `mask`, ascending, when they are few
        self._jump_to_next_choice()
        self.num_given = len(self.tokens)  # those before the first choice, which other sequences may share

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    def choose(self, token: int) -> None:
        self.request.guide.accept(token)
        self.tokens.append(token)
        self._jump_to_next_choice()

    def completion(self, error: str | None = None) -> Completion:
        return Completion(self.request, self.tokens[len(self.request.prompt) :], self.num_forced, error)

    def _jump_to_next_choice(self) -> None:
        guide = self.request.guide
        while not self._ended():
            self._append_forced(list(guide.forced()))
            if self._ended():
                break
            self.mask = guide.allowed()
            self.few = _few_tokens(self.mask)
            if self.few is None or len(self.few) > 1:
                return
            if len(self.few) == 0:
                break
            guide.accept(int(self.few[0]))
            self._append_forced([int(self.few[0])])
        self.finished = True

    def _append_forced(self, tokens: list[int]) -> None:
        del tokens[self.request.max_tokens - self.num_output :]
        self.tokens += tokens
        self.num_forced += len(tokens)

    def _ended(self) -> bool:
        return self.request.guide.done or self.num_output >= self.request.max_tokens


def _few_tokens(mask: NDArray[np.uint32]) -> NDArray[np.intp] | None:
    words = mask.nonzero()[0]
    if len(words) > FEW_TOKENS:
        return None
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").nonzero()[0]
    return words[bits >> 5] * 32 + (bits & 31) if len(bits) <= FEW_TOKENS else None
