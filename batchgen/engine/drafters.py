"""Where speculation's guesses come from."""

import sys
from collections.abc import Iterator
from collections.abc import Sequence as SequenceOf
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import ArrayLike

from batchgen.engine.core import Engine
from batchgen.engine.sequence import Sequence
from batchgen.engine.speculation import Guess

_MATCH_LENGTHS = (1, 2, 3, 6, 12)
_REMEMBERED_TOKENS = 16_384
_END = chr(0x10FFFF)  # beyond any vocabulary


class LookupDrafter:
    """Finds the last few tokens in the sequence's own text or in earlier answers, and guesses what followed.

    Tokens are held as the characters of a string, for the speed of `str.rfind`.
    """

    def __init__(self) -> None:
        self._answers = ""
        self._texts: dict[Sequence, str] = {}

    def prepare(self, sequences: SequenceOf[Sequence]) -> None:
        known = {sequence: self._texts.get(sequence, "") for sequence in sequences}
        self._texts = {
            sequence: text + _as_text(sequence.tokens[len(text) :]) for sequence, text in known.items()
        }

    def guesses(self, origin: Sequence, ahead: Sequence) -> Iterator[Guess]:
        own = self._texts[origin] + "".join(map(chr, ahead.tokens[len(origin.tokens) :]))
        is_label = ahead.choice.few is not None
        for source, text in (("own", own), ("answers", self._answers)):
            # A longer ending is only where a shorter one is, so each search goes on from the last find.
            best, end = None, len(text) - 1
            for length in _MATCH_LENGTHS:
                ending = own[-length:]
                if (found := text.rfind(ending, 0, end)) < 0:
                    break
                best, end = length, found + len(ending)
            if best:
                yield Guess(ord(text[end]), (source, best, is_label))

    def remember(self, finished: SequenceOf[Sequence]) -> None:
        if not finished:
            return
        outputs = [each.tokens[each.num_prompt :] for each in finished]
        text = _as_text(np.frombuffer(b"".join(outputs), np.uint32))
        bounds = accumulate(map(len, outputs), initial=0)
        self._answers += "".join(text[start:stop] + _END for start, stop in pairwise(bounds))
        if len(self._answers) > 2 * _REMEMBERED_TOKENS:
            self._answers = self._answers[-_REMEMBERED_TOKENS:]


class ModelDrafter:
    """A small model with the same tokenizer writes ahead, under the same grammar and with the same seed.

    Each draft is a new request to its engine, whose prefix cache still holds all but the newest tokens.
    """

    def __init__(self, engine: Engine, context_length: int = sys.maxsize, steps: int = 4) -> None:
        self._longest = context_length - steps
        self._engine = engine
        self._steps = steps
        self._ahead: dict[Sequence, list[int]] = {}

    def prepare(self, sequences: SequenceOf[Sequence]) -> None:
        requests = {
            replace(
                sequence.request,
                prompt=sequence.tokens[:],
                guide=sequence.guide.fork(),
                max_tokens=self._steps,
                steering=None,
                record=False,
            ): sequence
            for sequence in sequences
            if len(sequence.tokens) <= self._longest
        }
        self._ahead = {requests[done.request]: list(done.tokens) for done in self._engine.generate(requests)}

    def guesses(self, origin: Sequence, ahead: Sequence) -> Iterator[Guess]:
        taken = len(ahead.tokens) - len(origin.tokens)
        return (Guess(token, "model") for token in self._ahead.get(origin, [])[taken : taken + 1])

    def remember(self, finished: SequenceOf[Sequence]) -> None:
        """Its engine forgets by itself."""


def _as_text(tokens: ArrayLike) -> str:
    """A picture's tokens, which are beyond Unicode, all become the character before `_END`."""
    return str(np.minimum(np.array(tokens, "<u4"), ord(_END) - 1).tobytes(), "utf-32-le", "surrogatepass")
