"""Respells the regular expressions of JavaScript, Rust and POSIX in the syntax that Python's parser reads."""

import re
from collections.abc import Iterator
from typing import Literal

from batchgen.grammar.limits import MAX_PATTERN_RANGES
from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.charsets import Ranges

# JSON Schema's patterns are JavaScript's, `regex` is Python's, and Pydantic's and Lark's are Rust's.
Dialect = Literal["javascript", "python", "rust"]

_PIECE = re.compile(
    r"\\[pPux]\{[^{}]*\}|\\[pP][A-Z]|\\c[A-Za-z]|\\k<\w+>|\\b\{[a-z-]+\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w"
    r"|\\.|\(\?<(?=\w)|\[:\^?[a-z]{4,6}:\]|--|.",
    re.S,
)
_POSIX = {
    **{"alpha": "a-zA-Z", "upper": "A-Z", "lower": "a-z", "digit": "0-9", "alnum": "a-zA-Z0-9"},
    **{"word": "a-zA-Z0-9_", "xdigit": "0-9a-fA-F", "blank": r" \t", "space": r" \t-\r"},
    **{"punct": r"!-\x2f:-@\x5b-`\x7b-~", "graph": "!-~", "print": " -~"},
    **{"cntrl": r"\x00-\x1f\x7f", "ascii": r"\x00-\x7f"},
}
_SHORTHANDS = (r"\w", r"\d", r"\s")
_RENAMED = {"(?<": "(?P<", r"\z": r"\Z"}
_CLASS_RANGES = 400  # the least that a class counts for when finding its members takes a pass over Unicode


def strict_spelling(source: str, dialect: Dialect) -> str:
    r"""With no POSIX class, and with the dash in `[\w-.]` and JavaScript's `\<` as plain characters."""
    return "".join(piece for part in _parts(source, dialect) for piece in part)


def as_python(source: str, dialect: Dialect, *, joins_surrogates: bool = True) -> str:
    """Raises ValueError."""
    count = 0

    def members(ranges: Ranges, least: int = 0) -> str:
        nonlocal count
        check_ranges(count := count + max(len(ranges), least))
        return _spelled(ranges) or r"\ud800"  # which is no character

    def respelled(piece: str, in_class: bool) -> str:
        if piece[:2] in (r"\p", r"\P") and len(piece) > 2:
            ranges = charsets.category(name := piece[2:].strip("{}"))
            least = 0 if ranges else _CLASS_RANGES
            if not (ranges := ranges or charsets.matching(rf"\p{{{name}}}")):
                raise ValueError(f"{piece} names no Unicode category, script or property")
            spelled = members(ranges if piece[1] == "p" else charsets.complement(ranges), least)
            return spelled if in_class else f"[{spelled}]"
        if piece[:3] in (r"\u{", r"\x{"):
            return rf"\U{piece[3:-1]:0>8}"
        if piece.startswith(r"\u") and len(piece) > 2 and joins_surrogates:
            return bytes.fromhex(piece.replace(r"\u", "")).decode("utf-16-be")
        if piece.startswith(r"\c") and len(piece) == 3:
            return rf"\x{ord(piece[2]) % 32:02x}"
        if piece.startswith("[:") and (in_class or piece.strip("[:^]") in _POSIX):
            raise ValueError(f"{piece} is no class here. POSIX's go inside another, as in [[:alpha:]]")
        if in_class:
            return piece
        if piece.startswith(r"\k<"):
            return f"(?P={piece[3:-1]})"
        is_boundary = dialect == "rust" and piece.startswith((r"\<", r"\>", r"\b{"))
        return r"\b" if is_boundary else _RENAMED.get(piece, piece)

    pieces = []
    for part in _parts(re.sub(r"^\^(\(\?[a-z]+\))", r"\1^", source), dialect):
        text = "".join(part)
        bare = "".join(
            "\\" if piece[0] == "\\" else piece for piece in part[1:]
        )  # an escaped character is no operator
        if text in ("[]", "[^]"):
            pieces.append(r"[\ud800]" if text == "[]" else r"[\x00-\U0010ffff]")
        elif dialect == "rust" and re.search(r"\[|&&|--|~~", bare):
            if not (ranges := charsets.matching(re.sub(r"\\[xu]\{(\w+)\}", _long_escape, text))):
                raise ValueError(f"the class {text:.40} is empty or unfinished")
            pieces.append(f"[{members(ranges, _CLASS_RANGES)}]")
        elif "&&[" in bare:
            raise ValueError("`&&` does not intersect classes in this dialect. List the characters")
        else:
            pieces += [respelled(piece, len(part) > 1) for piece in part]
    return "".join(pieces)


def for_regex_module(python: str) -> str:
    r"""A pattern that means to the `regex` module what this one does to `re`, whose `\w` is not quite its."""
    is_ascii = re.search(r"\(\?[a-z]*a[a-z]*[:)]", python)
    word, space = r"\p{L}\p{N}_", r"\s\x1c-\x1f"
    before, after = f"(?<=[{word}])", f"(?=[{word}])"
    boundary = f"(?:{before}(?!{after})|(?!{before}){after})"
    outside = {r"\w": f"[{word}]", r"\W": f"[^{word}]", r"\s": f"[{space}]", r"\S": f"[^{space}]"}
    outside |= {r"\b": boundary, r"\B": f"(?!{boundary})"}
    inside = {r"\w": word, r"\s": space}
    pieces = []
    for part in _parts(python, "python"):
        for piece in part:
            if is_ascii:
                pieces.append(piece)
            elif len(part) > 1 and piece in (r"\W", r"\S"):
                pieces.append(_spelled(charsets.complement(charsets.python_shorthand(piece[1].lower()))))
            else:
                pieces.append((inside if len(part) > 1 else outside).get(piece, piece))
    # To the module, `{e}` and the like ask for a fuzzy match.
    return re.sub(r"(\\.)|\{(?=[\d<=+]*[deis])", lambda match: match[1] or r"\{", "".join(pieces), flags=re.S)


def check_ranges(count: int) -> None:
    if count > MAX_PATTERN_RANGES:
        raise ValueError(f"its classes pass the limit of {MAX_PATTERN_RANGES:,} ranges")


def _parts(source: str, dialect: Dialect) -> Iterator[list[str]]:
    """The pieces of each class together, and every other piece alone."""
    part: list[str] = []
    depth = 0
    for piece in _PIECE.findall(source):
        if not depth:
            if piece == "[":
                part, depth = [piece], 1
            else:
                yield [piece[1] if piece in (r"\<", r"\>") and dialect != "rust" else piece]
            continue
        if piece == "]" and (dialect == "javascript" or part not in (["["], ["[", "^"])):
            depth -= 1
        elif piece == "[" and dialect == "rust":
            depth += 1
        elif piece in ("-", "-" if dialect == "rust" else "--") and part[-1].lower() in _SHORTHANDS:
            piece = "\\" + piece
        elif piece in (r"\<", r"\>"):
            piece = piece[1]
        elif piece.startswith("[:") and (listed := _POSIX.get(piece.strip("[:^]"))):
            piece = _outside(listed) if "^" in piece else listed
        part.append(piece)
        if not depth:
            yield part
    if depth:  # JavaScript's `[^]` has no other meaning here
        is_any = part[:3] == ["[", "^", "]"]
        yield from [part[:3], *([piece] for piece in part[3:])] if is_any else [part]


def _outside(listed: str) -> str:
    """The members of a class for all characters but some ASCII ones, as every dialect reads them."""
    ranges = charsets.complement(charsets.matching(f"[{listed}]"))
    return "".join(
        "-".join(rf"\x{code:02x}" if code < 0x100 else chr(code) for code in pair) for pair in ranges
    )


def _spelled(ranges: Ranges) -> str:
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)


def _long_escape(match: re.Match[str]) -> str:
    return rf"\U{match[1]:0>8}"
