"""Finds a short ending for a Lark grammar, of which llguidance tells only the bytes that may come next."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from llguidance import LLMatcher

from batchgen.grammar.regex.charsets import PLAIN

_CLOSERS = b"\"'`)]}>;.\n"
_ORDER = bytes(dict.fromkeys([*_CLOSERS, *b"0123456789", *PLAIN.encode(), *range(255)]))
_WALKS = 12
_MAX_BYTES = 2_000
_MAX_VISITS = 80  # to places that allow the same bytes, after which a walk that is not patient gives up
_MAX_CUTS = 1_500


def finishes(matcher: LLMatcher, ending: bytes) -> bool:
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(ending)) and matcher.is_accepting()


def finish_bytes(matcher: LLMatcher, markers: Sequence[bytes], *, is_patient: bool) -> bytes | None:
    """The shortest of a few seeded walks, less what it can do without.

    Each walk prefers closing bytes, and bytes that it has not tried. Where any text may go on, only one of
    the grammar's `markers` may lead further, so they are tried whole.
    """
    best, visits = None, _MAX_BYTES if is_patient else _MAX_VISITS + 2 * len(markers)
    for seed in range(_WALKS):
        limit = _MAX_BYTES if best is None else len(best) - 1
        text = _walk(matcher.deep_copy(), markers, seed, limit, visits)
        if text is not None and (best is None or len(text) < len(best)):
            best = text
        if best is not None and len(best) <= 1:
            break
    return None if best is None else _pared(matcher, best)


def _walk(
    matcher: LLMatcher, markers: Sequence[bytes], seed: int, limit: int, most_visits: int
) -> bytes | None:
    shuffler = random.Random(seed)
    text = bytearray()
    visits: Counter[bytes] = Counter()
    while not matcher.is_accepting():
        mask = matcher.compute_logit_bias()[:255]  # byte 255 starts a control token
        options, closers, printable = _allowed(mask)
        if not options or len(text) >= limit or visits[mask] > most_visits or matcher.is_error():
            return None
        marker = markers[visits[mask] // 2 % len(markers)] if markers and visits[mask] % 2 else b""
        if marker and seed % 3 != 2 and matcher.validate_tokens(list(marker)) == len(marker):
            step = list(marker)
        elif closers and visits[mask] < 4 << seed % 6:
            step = [closers[visits[mask] // 2 % len(closers) if seed % 2 else 0]]
        elif seed:
            step = [shuffler.choice(printable or options)]
        else:
            step = [options[visits[mask] // 2 % len(options)]]
        visits[mask] += 1
        text += bytes(step)
        matcher.consume_tokens(step)
    return bytes(text)


@lru_cache(maxsize=256)
def _allowed(mask: bytes) -> tuple[list[int], list[int], list[int]]:
    """All the bytes in order of preference, those that close something, and those that print."""
    options = [byte for byte in _ORDER if mask[byte]]
    return options, [b for b in options if b in _CLOSERS], [b for b in options if 32 <= b < 127]


def _pared(matcher: LLMatcher, ending: bytes) -> bytes:
    """Cuts out each stretch that the ending is whole without, the longest first."""
    cuts, size = _MAX_CUTS, len(ending)
    while size and cuts > 0:
        start = 0
        while start + size <= len(ending) and cuts > 0:
            cuts -= 1
            if finishes(matcher, shorter := ending[:start] + ending[start + size :]):
                ending = shorter
            else:
                start += 1 + size // 16
        size = min(len(ending), size - 1 if size <= 24 else size // 2)
    return ending
