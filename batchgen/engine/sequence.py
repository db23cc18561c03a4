"""A request while the engine works on it."""

from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.memo import Memo
from batchgen.engine.pages import as_tokens, no_pages
from batchgen.engine.request import Completion, Decision, Request, Sampling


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
    weighs_mask: bool = False  # then `few` is None, since that takes every token's logit

    def allows(self, token: int) -> bool:
        return token >> 5 < len(self.mask) and bool(int(self.mask[token >> 5]) >> (token & 31) & 1)


class Sequence:
    """A prompt and its answer so far. Unless it is finished, its next token is `choice`."""

    choice: Choice

    def __init__(self, request: Request, memo: Memo | None = None) -> None:
        self.request = request
        self.guide = request.guide
        self.tokens = as_tokens(())
        self.tokens.extend(request.prompt)  # which leaves room, so that the answer does not move it again
        self.table = no_pages()
        self.num_prompt = len(self.tokens)
        self.num_computed = 0
        self.num_forced = 0
        self.num_borrowed = 0  # the leading pages of `table` that others were using when it was admitted
        self.num_shared = self.num_prompt  # the fewest tokens that any admission found there
        self.decisions: list[Decision] = []
        self.finished = False
        self._memo = memo or Memo()
        self._hash: blake2b | None = None  # of its first `_num_hashed` tokens, once it has been sampled
        self._num_hashed = 0
        self._jump_to_next_choice()
        self.num_given = len(self.tokens)  # those before the first choice, which other sequences may share

    @property
    def begun(self) -> bool:
        """Whether the model has chosen a token for it."""
        return len(self.tokens) > self.num_given

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def output(self) -> list[int]:
        return self.tokens[self.num_prompt :].tolist()

    def choose(self, token: int, decision: Decision | None = None) -> None:
        if decision is not None:
            self._note(decision)
        other = self.guide.accept(token)
        self.tokens.append(token if other is None else other)
        self._jump_to_next_choice()

    def fork(self) -> "Sequence":
        """A copy to try tokens on. It owns no pages."""
        twin = object.__new__(Sequence)
        vars(twin).update(vars(self))
        twin.guide, twin.tokens, twin.table = self.guide.fork(), self.tokens[:], no_pages()
        twin.decisions, twin._hash = [], self._hash and self._hash.copy()
        return twin

    def completion(self, error: str | None = None) -> Completion:
        return Completion(self.request, self.output, self.num_forced, error, self.decisions, self.num_shared)

    def _note(self, decision: Decision) -> None:
        if self.guide.wants_odds and decision.allowed is not None and decision.unsteered is not None:
            self.guide.hear_odds(
                dict(zip(decision.allowed.tolist(), decision.unsteered.tolist(), strict=True))
            )
        if decision.mass is not None:
            decision = replace(decision, probability=self.guide.weigh(decision.probability, decision.mass))
        if self.request.record:
            self.decisions.append(decision)

    def _jump_to_next_choice(self) -> None:
        request, guide, tokens = self.request, self.guide, self.tokens
        while True:
            position = len(tokens) - self.num_prompt
            if forced := guide.forced():
                tokens.extend(forced := forced[: request.max_tokens - position])
                self.num_forced += len(forced)
                position += len(forced)
            if guide.done or position >= request.max_tokens:
                break
            mask = guide.allowed()
            weighs_mask = guide.wants_mass
            few = None if weighs_mask else self._memo.few_tokens(mask)
            if few is None or len(few) > 1:
                bias = request.steering(guide, few) if request.steering and few is not None else None
                uniform = self._uniform() if request.sampling.temperature else 0.0
                record = request.record or guide.wants_odds or weighs_mask
                self.choice = Choice(
                    position, mask, few, bias, request.sampling, uniform, record, weighs_mask
                )
                return
            if len(few) == 0:
                break
            other = guide.accept(only := int(few[0]))
            tokens.append(only if other is None else other)
            self.num_forced += 1
        self.finished = True

    def _uniform(self) -> float:
        """A number in [0, 1) that depends on the seed, the sample's number and the tokens so far alone."""
        if self._hash is None:
            self._hash = self._memo.hash_of(self.request.sampling, self.tokens)
        else:
            self._hash.update(self.tokens[self._num_hashed :])
        self._num_hashed = len(self.tokens)
        return (int.from_bytes(self._hash.digest(), "little") >> 11) / 2**53
