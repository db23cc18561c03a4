"""Finds a short ending for a Lark grammar, of which llguidance tells only the bytes that may come next."""

import random
from collections import Counter

from llguidance import LLMatcher

from batchgen.grammar.regex.charsets import PLAIN

_CLOSERS = b"\"'`)]}>;.\n"
_ORDER = bytes(dict.fromkeys([*_CLOSERS, *b"0123456789", *PLAIN.encode(), *range(255)]))
_WALKS = 12
_MAX_BYTES = 2_000


def finish_bytes(matcher: LLMatcher) -> bytes | None:
    """The shortest of a few seeded walks. Each prefers closing bytes, and bytes that it has not tried."""
    best = None
    for seed in range(_WALKS):
        found = _walk(matcher.deep_copy(), seed, _MAX_BYTES if best is None else len(best) - 1)
        best = best if found is None else found
        if best is not None and len(best) <= 1:
            break
    return best


def _walk(matcher: LLMatcher, seed: int, limit: int) -> bytes | None:
    shuffler = random.Random(seed)
    text = bytearray()
    visits: Counter[bytes] = Counter()
    while not matcher.is_accepting():
        mask = matcher.compute_logit_bias()[:255]  # byte 255 starts a control token
        options = [byte for byte in _ORDER if mask[byte]]
        if not options or len(text) >= limit:
            return None
        closers = [byte for byte in options if byte in _CLOSERS]
        if closers and visits[mask] < 4 << seed % 6:
            byte = closers[visits[mask] % len(closers) if seed % 2 else 0]
        elif seed:
            byte = shuffler.choice([option for option in options if 32 <= option < 127] or options)
        else:
            byte = options[visits[mask] % len(options)]
        visits[mask] += 1
        text.append(byte)
        matcher.consume_token(byte)
    return bytes(text)
