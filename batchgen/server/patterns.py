r"""A regular expression in the plain syntax that every server reads alike.

llama.cpp takes a pattern with `\d` in it, and then drops the whole constraint in silence.
"""

from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.patterns import Chars, Concat, Either, Regex

_MOST_RANGES = 32  # a class with more, such as all letters, is widened to everything beyond ASCII
_BEYOND_ASCII = (0x80, charsets.ANY[-1][1])


def portable_pattern(regex: Regex) -> str:
    return f"^{_write(regex)}$"


def _write(regex: Regex) -> str:
    if isinstance(regex, Chars):
        return _class(regex.ranges)
    if isinstance(regex, Concat):
        return "".join(map(_write, regex.parts))
    if isinstance(regex, Either):
        return f"({'|'.join(map(_write, regex.options))})"
    body = _write(regex.body) if isinstance(regex.body, Chars) else f"({_write(regex.body)})"
    return f"{body}{{{regex.low},{'' if regex.high is None else regex.high}}}"


def _class(ranges: charsets.Ranges) -> str:
    ranges = charsets.union([*ranges, _BEYOND_ASCII]) if len(ranges) > _MOST_RANGES else ranges
    if negated := not ranges or ranges[-1][1] == _BEYOND_ASCII[1]:
        ranges = charsets.complement(ranges) or ((0, 0),)
    members = "".join(_code(low) if low == high else f"{_code(low)}-{_code(high)}" for low, high in ranges)
    return f"[{'^' * negated}{members}]"


def _code(point: int) -> str:
    if chr(point).isalnum() or point > 0xFFFF:
        return chr(point)
    return rf"\x{point:02x}" if point <= 0xFF else rf"\u{point:04x}"
