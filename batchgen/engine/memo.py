"""What one engine's sequences would each work out alike: a mask's tokens, and the hash of a prefix."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.pages import TOKEN_BYTES, Tokens, common_blocks
from batchgen.engine.pictures import FIRST_PICTURE_TOKEN
from batchgen.engine.request import Sampling

# Up to this many allowed tokens are listed by id, and only their rows of the output head are multiplied.
FEW_TOKENS = 256
_MOST_MASKS = 2048
_MOST_SEEDS = 256
_BLOCK = 64 * TOKEN_BYTES  # a hash's state is kept after each of these

Mask = NDArray[np.uint32]
Few = NDArray[np.intp] | None


class Memo:
    def __init__(self) -> None:
        self._few: dict[int, tuple[Few, Mask]] = {}  # by the id of a mask, which is kept so that its id is
        self._hashes: dict[tuple[int, int, int], tuple[bytes, list[blake2b]]] = {}  # along the last prompt

    def few_tokens(self, mask: Mask) -> Few:
        """The tokens in `mask`, ascending, if they are few. Guides share the masks that are read-only."""
        if known := self._few.get(id(mask)):
            return known[0]
        few = _few_tokens(mask)
        if not mask.flags.writeable:
            if len(self._few) == _MOST_MASKS:
                self._few.clear()
            self._few[id(mask)] = few, mask
        return few

    def hash_of(self, sampling: Sampling, tokens: Tokens) -> blake2b:
        """Of the seed, the sample's and the attempt's numbers and the tokens. The caller may add to it."""
        key, data = (sampling.seed, sampling.sample, sampling.attempt), tokens.tobytes()
        if key not in self._hashes:
            if len(self._hashes) == _MOST_SEEDS:
                self._hashes.clear()
            self._hashes[key] = b"", [blake2b("{}/{}/{}/".format(*key).encode(), digest_size=8)]
        last, states = self._hashes[key]
        self._hashes[key] = data, states
        done = common_blocks(data, last, _BLOCK, len(states) - 1)
        del states[done + 1 :]
        # A picture's ids differ from run to run, so they all count as the first.
        rest = np.minimum(np.frombuffer(data, "<u4", offset=done * _BLOCK), FIRST_PICTURE_TOKEN).tobytes()
        state = states[-1].copy()
        for start in range(0, len(rest), _BLOCK):
            state.update(rest[start : start + _BLOCK])
            if start + _BLOCK <= len(rest):
                states.append(state.copy())
        return state


def _few_tokens(mask: Mask) -> Few:
    words = mask.nonzero()[0]
    if len(words) > FEW_TOKENS:
        return None
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").nonzero()[0]
    return words[bits >> 5] * 32 + (bits & 31) if len(bits) <= FEW_TOKENS else None
