"""llama.cpp's GBNF, as Lark."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_GBNF_RULES

_FIRST_RULE = re.compile(r"(?:\s++|#.*+)*+[\w-]+\s*::=")
_PIECE = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|\[(?:[^\]\\\n]|\\.)*+\]?|#.*|\s+|\.',
)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def is_gbnf(text: str) -> bool:
    return _FIRST_RULE.match(text) is not None


def from_gbnf(text: str) -> str:
    if text.count("::=") > MAX_GBNF_RULES:
        raise JobError(f"grammar: more than the limit of {MAX_GBNF_RULES:,} GBNF rules. Write it in Lark")
    try:
        return gbnf_to_lark(_PIECE.sub(_convertible, text))
    except Exception as error:  # the converter raises that very class
        raise JobError(f"grammar: this GBNF grammar cannot be read: {error!s:.300}. Correct it") from error


def _convertible(match: re.Match[str]) -> str:
    """The converter misspells code points, takes `.` for no line end, and lets no line begin with `|`."""
    piece = match[0]
    if piece == ".":
        return r"[\x00-" + chr(0x10FFFF) + "]"
    if piece[0] in '"[':
        return _ESCAPE.sub(lambda escape: _character(escape, in_class=piece[0] == "["), piece)
    return "" if piece[0] == "#" else " " if match.string.startswith("|", match.end()) else piece


def _character(escape: re.Match[str], *, in_class: bool) -> str:
    if not escape.lastindex:
        return escape[0][1] if escape[0] in (r"\[", r"\]") and not in_class else escape[0]
    code = int(escape[escape.lastindex], 16)
    if in_class and code < 0x80:
        return rf"\x{code:02x}"
    return {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}.get(chr(code), chr(code))
