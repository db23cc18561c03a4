"""A request while the engine works on it."""

import copy
import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.pages import Page
from batchgen.engine.pictures import FIRST_PICTURE_TOKEN
from batchgen.engine.request import Completion, Decision, Request, Sampling

# Up to this many allowed tokens are listed by id, and only their rows of the output head are multiplied.
FEW_TOKENS = 256


@dataclass(slots=True)
class Choice:
    """A place where more than one token is allowed, with all that decides it but the logits."""

    position: int  # in the output
    mask: NDArray[np.uint32]
    few: NDArray[np.intp] | None  # the tokens in `mask`, ascending, when they are few
    bias: NDArray[np.float32] | None  # for each of `few`
    sampling: Sampling
    uniform: float
    record: bool

    def allows(self, token: int) -> bool:
        return token >> 5 < len(self.mask) and bool(int(self.mask[token >> 5]) >> (token & 31) & 1)


class Sequence:
    """A prompt and its answer so far. Unless it is finished, its next token is `choice`."""

    choice: Choice

    def __init__(self, request: Request) -> None:
        self.request = request
        self.guide = request.guide
        self.tokens = list(request.prompt)
        self.table: list[Page] = []
        self.num_computed = 0
        self.num_forced = 0
        self.num_shared = len(request.prompt)  # the fewest that any admission found in the cache
        self.decisions: list[Decision] = []
        self.finished = False
        self._jump_to_next_choice()
        self.num_given = len(self.tokens)  # those before the first choice, which other sequences may share

    @property
    def begun(self) -> bool:
        """Whether the model has chosen a token for it."""
        return len(self.tokens) > self.num_given

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    def choose(self, token: int, decision: Decision | None = None) -> None:
        if decision is not None:
            self.decisions.append(decision)
        self.tokens.append(self._accepted(token))
        self._jump_to_next_choice()

    def fork(self) -> "Sequence":
        """A copy to try tokens on. It owns no pages."""
        twin = copy.copy(self)
        twin.guide, twin.tokens, twin.table, twin.decisions = self.guide.fork(), list(self.tokens), [], []
        return twin

    def completion(self, error: str | None = None) -> Completion:
        return Completion(self.request, self.output, self.num_forced, error, self.decisions, self.num_shared)

    def _accepted(self, token: int) -> int:
        other = self.guide.accept(token)
        return token if other is None else other

    def _jump_to_next_choice(self) -> None:
        guide = self.guide
        while True:
            self._append_forced(list(guide.forced()))
            if guide.done or self.num_output >= self.request.max_tokens:
                break
            mask = guide.allowed()
            few = _few_tokens(mask)
            if few is None or len(few) > 1:
                self.choice = self._choice(mask, few)
                return
            if len(few) == 0:
                break
            self._append_forced([self._accepted(int(few[0]))])
        self.finished = True

    def _choice(self, mask: NDArray[np.uint32], few: NDArray[np.intp] | None) -> Choice:
        request = self.request
        bias = request.steering(self.guide, few) if request.steering and few is not None else None
        uniform = self._uniform() if request.sampling.temperature else 0.0
        return Choice(self.num_output, mask, few, bias, request.sampling, uniform, request.record)

    def _uniform(self) -> float:
        """A number in [0, 1) that depends on the seed, the sample's number and the tokens so far alone."""
        sampling = self.request.sampling
        digest = hashlib.blake2b(
            f"{sampling.seed}/{sampling.sample}/{sampling.attempt}/".encode(), digest_size=8
        )
        digest.update(np.minimum(np.array(self.tokens, "<u4"), FIRST_PICTURE_TOKEN).tobytes())
        return (int.from_bytes(digest.digest(), "little") >> 11) / 2**53

    def _append_forced(self, tokens: list[int]) -> None:
        del tokens[self.request.max_tokens - self.num_output :]
        self.tokens += tokens
        self.num_forced += len(tokens)


def _few_tokens(mask: NDArray[np.uint32]) -> NDArray[np.intp] | None:
    words = mask.nonzero()[0]
    if len(words) > FEW_TOKENS:
        return None
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").nonzero()[0]
    return words[bits >> 5] * 32 + (bits & 31) if len(bits) <= FEW_TOKENS else None
