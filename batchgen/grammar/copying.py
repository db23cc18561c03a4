"""What the row's own text says of a value that the model may be copying from it."""

import json
import re
from collections.abc import Iterator

from batchgen.grammar.answer import split_last_character

OPENS_A_QUOTATION = " \t\n([{="  # a quote mark after one of these
_CONTEXT = 6  # characters on either side of a place, by which it is found in the row
_LEAST_CONTEXT = 3
_MOST_PLACES = 8
_WORD_BYTES = 64

_EMOJI = re.compile("[\u2600-\u27bf\U0001f000-\U0001faff]")
_SINGLE_QUOTE = re.compile(r"(?<![^\W\d])'|'(?![^\W\d])")  # between letters it is an apostrophe
_ONE_QUOTATION = re.compile("'[^']*'?")  # with no text around it, nothing shows that it was copied
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(rf'\\(u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|u{_HEX}{{4}}|["\'\\/bfnrt])')
_BEGUN_ESCAPE = re.compile(rf"(\\u[dD][89abAB]{_HEX}{{2}})?(\\(u{_HEX}{{0,3}})?)?\Z")
_JSON_STRING = re.compile(r'(?:":|\[|",)\s*+"((?:[^"\\\n]|\\["\\/bfnrtu])*+)(?="\s*[,\]}])')


def goes_on(row: str, value: str, following: str) -> bool:
    """Whether the row has the end of `value`, and then `following`."""
    return value[-_CONTEXT:] + following in row


def is_inch_mark(row: str, value: str) -> bool:
    """Whether the row goes on from the digit that ends `value` with a quote mark that closes nothing."""
    context = value[-_CONTEXT:]
    if not value[-1:].isdigit() or (found := row.find(f'{context}"')) < 0:
        return False
    before = row[: found + len(context)].replace('\\"', "").replace('""', "")  # as JSON and CSV escape one
    previous = before.rfind('"')
    return previous < 0 or before[previous - 1 : previous] not in OPENS_A_QUOTATION + ",:"


def has_emoji(row: str) -> bool:
    return not row.isascii() and _EMOJI.search(row) is not None


def next_emoji(row: str, value: str) -> str | None:
    """The one with which the row goes on from `value`, unless it also does with a backslash."""
    context = value[-_CONTEXT:]
    if not value or (found := row.find(context)) < 0 or goes_on(row, value, "\\"):
        return None
    emoji = _EMOJI.match(row, found + len(context))
    return emoji[0] if emoji else None


def with_row_quotes(value: str, row: str) -> str:
    """A model that avoids escapes writes `a 'draft' copy` for the row's `a "draft" copy`."""
    if '"' not in row or value in row or _ONE_QUOTATION.fullmatch(value):
        return value
    parts = _SINGLE_QUOTE.split(value)
    found = re.search("['\"]".join(map(re.escape, parts)), row) if parts[1:] else None
    return found[0] if found else value


def word_endings(row: str, value: bytes) -> Iterator[str]:
    """What follows the value's last word, at each place where a word of the row starts with it."""
    text, unfinished = split_last_character(value[-_WORD_BYTES:].rpartition(b" ")[2])
    at = -1
    for _ in range(_MOST_PLACES if text and not unfinished else 0):
        while (at := row.find(text, at + 1)) > 0 and row[at - 1].isalnum():
            pass
        if at < 0:
            return
        yield row[at + len(text) :][: 2 * _CONTEXT]


def unescaped(raw: str, row: str) -> str:
    r"""The text that the inside of a JSON string stands for, when the model may not have escaped it.

    In `C:\temp`, `\t` is two characters if the row has them there, and otherwise a tab.
    """
    if "\\" not in raw:
        return raw
    source = row
    if "\\" not in row or any(raw in found[1] for found in _JSON_STRING.finditer(row)):
        row = ""  # what the row holds as JSON is escaped there too
    value, at = "", 0
    blanked = _ESCAPE.sub(lambda escape: "_" * len(escape[0]), raw)
    while (found := raw.find("\\", at)) >= 0:
        value += raw[at:found]
        escape = _ESCAPE.match(raw, found)
        if escape and not _is_verbatim(escape, value, row, blanked):
            value, at = value + _meaning(escape[0]), escape.end()
        else:
            # Before a character that needs no escape, it is text, unless the row has all but the backslash.
            following = raw[found + 1 : found + 2]
            is_stray = not escape and following != "" and value != "" and goes_on(source, value, following)
            value, at = value + "\\" * (not is_stray or goes_on(source, value, "\\")), found + 1
    return value + raw[at:]


def without_begun_escape(raw: str) -> str:
    """Leaves out the end of `raw` for as long as its meaning depends on what comes next."""
    begun = _BEGUN_ESCAPE.search(raw, max(0, len(raw) - len(r"\ud83d\ude0")))
    return raw[: begun.start()] if begun and not ends_in_backslash(raw[: begun.start()]) else raw


def ends_in_backslash(raw: str) -> bool:
    """One that no other escapes."""
    return (len(raw) - len(raw.rstrip("\\"))) % 2 == 1


def _meaning(escape: str) -> str:
    return "'" if escape == r"\'" else str(json.loads(f'"{escape}"'))


def _is_verbatim(escape: re.Match[str], value: str, row: str, blanked: str) -> bool:
    """`blanked` is the raw text, with only those backslashes that start no escape."""
    raw, spelled = escape.string, escape[0]
    before, after = value[-_CONTEXT:], raw[escape.end() :][:_CONTEXT]
    as_written, as_meant = (_agreement(row, before, each, after) for each in (spelled, _meaning(spelled)))
    least = min(_LEAST_CONTEXT, len(before + after))
    if max(as_written, as_meant) >= least:
        return as_written >= as_meant
    # A word with a backslash that escapes nothing, as in `C:\Users\new`, was written without escapes.
    at = escape.start()
    word = re.split(r"\s", blanked[:at][-100:])[-1] + re.split(r"\s", blanked[at:][:100])[0]
    return spelled[1].isalpha() and "\\" in word


def _agreement(row: str, before: str, middle: str, after: str) -> int:
    """How many characters around `middle` the row has with it, or -1 if it lacks `middle`."""
    if middle not in row:
        return -1
    found = middle
    for character in after:
        if found + character not in row:
            break
        found += character
    for character in reversed(before):
        if character + found not in row:
            break
        found = character + found
    return len(found) - len(middle)
