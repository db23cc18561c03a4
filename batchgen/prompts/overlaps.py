"""Tokenizes what sorted prompts have in common only once, such as a passage with several questions.

A text is cut at a space between two words, well before it parts from the previous text. That one shows
whether the tokenizer splits there too: its own tokens must end with those of its tail alone. If the two tails
also begin with the same tokens, all that precedes them is the same. Otherwise the text is tokenized whole.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

_SHORTEST = 256  # characters in common, below which it does not pay
_STRIDE = 32  # a cut is at least this far before the texts part, and rounded so that neighbours have the same
_AGREEING = 3  # tokens
_BETWEEN_WORDS = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)

Encode = Callable[[Sequence[str]], list[list[int]]]


def encode_overlapping(encode: Encode, texts: Sequence[str]) -> list[list[int]]:
    """The same as `encode(texts)`."""
    cuts = [0, *(_cut(previous, text) for previous, text in pairwise(texts))]
    if not any(cuts):
        return encode(texts)
    tails = [(texts[n - 1][cut:] if cut else "", texts[n][cut:]) for n, cut in enumerate(cuts)]
    pieces = list(dict.fromkeys(piece for pair in tails for piece in pair))
    known = dict(zip(pieces, encode(pieces), strict=True))
    encoded: list[list[int]] = []
    for text, cut, pair in zip(texts, cuts, tails, strict=True):
        theirs, own = known[pair[0]], known[pair[1]]
        if not cut:
            encoded.append(own[:])
        elif theirs[:_AGREEING] == own[:_AGREEING] and encoded[-1][-len(theirs) :] == theirs:
            encoded.append(encoded[-1][: -len(theirs)] + own)
        else:
            encoded += encode([text])
    return encoded


def _cut(previous: str, text: str) -> int:
    """0 if the previous text's tail would cost more than the cut saves."""
    if len(text) < _SHORTEST or not previous.startswith(text[:_SHORTEST]):
        return 0
    ends = range(_SHORTEST, len(text) + 1, _STRIDE)
    latest = ends[bisect_left(ends, True, key=lambda end: previous[:end] != text[:end]) - 1] - _STRIDE
    found = _BETWEEN_WORDS.match(text, latest - 4 * _STRIDE, latest)
    return found.end() if found and 2 * found.end() > len(previous) else 0
