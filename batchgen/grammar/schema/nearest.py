"""The member of a set of strings that is nearest to a text."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from string import digits

from batchgen.grammar.schema.strings import Strings, TooIntricate, WorkLimit

_SEPARATORS = "-_ .:/"


def nearest_string(strings: Strings, text: str) -> str | None:
    """As much of `text` as fits, finished in the shortest way."""
    start = fitting_start(strings, text)
    for kept in dict.fromkeys(start[:length] for length in (None, -1, -4, len(start) // 2, 0)):
        with suppress(TooIntricate):
            if (found := strings.complete(kept)) is not None:
                return found
    return None


def fitting_start(strings: Strings, text: str) -> str:
    """`text`, in which a character that does not fit gives way to one like it, or else is left out."""
    kept = []
    with suppress(TooIntricate):
        for part in _fitting_parts(strings, text) if strings.has_pattern else [text]:
            kept.append(part)
    return "".join(kept)[: strings.max_length]


def _fitting_parts(strings: Strings, text: str) -> Iterator[str]:
    progress, is_capped, effort = strings.start(), False, WorkLimit()
    for index, written in enumerate(text):
        # After a digit that had to be lowered, the highest digits are the nearest: 02-30 becomes 02-28.
        is_capped &= written in digits
        character = "9" if is_capped else written
        for option in _stand_ins(character, is_member=strings.accepts(progress)):
            after = strings.follow(progress, option, effort)
            if after is not None and (strings.required or strings.accepts(after)):
                is_capped |= option in digits and option < character
                progress = after
                yield option
                break
        else:
            if written == "." and text[index - 1 : index].isdigit() and text[index + 1 : index + 2].isdigit():
                return  # without its point, 97.7 is not 977


def _stand_ins(character: str, *, is_member: bool) -> Iterator[str]:
    yield character
    plain = unicodedata.normalize("NFKD", character)[0]
    yield from (character.swapcase(), plain, plain.swapcase())
    if character == " ":
        yield from "_-"
    if character in digits:
        yield from sorted(digits, key=lambda digit: abs(int(digit) - int(character)))
    if not is_member and character.isalnum():
        yield from (separator + character for separator in _SEPARATORS)
