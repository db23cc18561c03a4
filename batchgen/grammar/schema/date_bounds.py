"""`formatMinimum` and its kin, which Ajv has for dates and times.

A bound with an offset is an instant. One without is compared with the clock as the answer writes it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from functools import partial
from typing import Any

from batchgen.grammar.regex import charsets
from batchgen.grammar.regex.patterns import ANYTHING, EMPTY, Chars, Concat, Either, Regex, Repeat
from batchgen.grammar.schema.strings import one_of

KEYWORDS = {
    "formatMinimum": "on or after",
    "formatExclusiveMinimum": "after",
    "formatMaximum": "on or before",
    "formatExclusiveMaximum": "before",
}
_DAY = date(2000, 1, 2)  # on which times are compared
_SECOND = timedelta(seconds=1)
_SPELLINGS = {"date": slice(10), "time": slice(11, 19), "date-time": slice(19)}
# In minutes. The grammar has a range of clock times for each, so it keeps to those that places use.
_OFFSETS = (*range(-12 * 60, 14 * 60 + 1, 30), 345, 525, 765, 825)
_DIGIT = Chars(charsets.of("0123456789"))
_FRACTION = Repeat(Concat((Chars(charsets.of(".")), Repeat(_DIGIT, 1, None))), 0, 1)


@dataclass(frozen=True)
class DateBound:
    keyword: str
    text: str
    format: str
    moment: datetime

    def __str__(self) -> str:
        return f"{KEYWORDS[self.keyword]} {self.text}"

    @property
    def is_lower(self) -> bool:
        return self.keyword.endswith("Minimum")

    def admits(self, moment: datetime) -> bool:
        if self.format == "date":
            moment = datetime.combine(moment, time())
        elif not (moment.tzinfo and self.moment.tzinfo):
            moment = moment.replace(tzinfo=self.moment.tzinfo)
        if moment == self.moment:
            return "Exclusive" not in self.keyword
        return (moment > self.moment) == self.is_lower

    def edge(self, zone: timezone) -> timedelta:
        """The first or last whole second that it admits on the clocks of `zone`, since the year 1."""
        clock = self.moment.replace(microsecond=0, tzinfo=None) - datetime.min
        if (own := self.moment.utcoffset()) is not None:
            clock += zone.utcoffset(None) - own
        span = timedelta(days=1) if self.format == "date" else _SECOND
        is_exclusive = "Exclusive" in self.keyword
        if self.is_lower:
            return clock + span * (is_exclusive or self.moment.microsecond > 0)
        return clock - _SECOND + span * (not is_exclusive or self.moment.microsecond > 0)


def date_bounds(schema: Mapping[str, Any]) -> Iterator[DateBound]:
    """Those of one subschema that are a date or a time, and that suit its `format` if it has one."""
    for keyword in KEYWORDS:
        if found := _read(text := schema.get(keyword)):
            name = schema.get("format", found[0])
            if name in (("time",) if found[0] == "time" else ("date", "date-time")):
                yield DateBound(keyword, str(text), *found)


def within(name: str, bounds: tuple[DateBound, ...]) -> Regex:
    """Holds a text of the format `name` to the bounds, but for a fraction of the last second."""
    bounds = tuple(bound for bound in bounds if (bound.format == "time") == (name == "time"))
    first, last = (_DAY, _DAY) if name == "time" else (date.min, date.max)
    earliest, latest = datetime.combine(first, time()), datetime.combine(last, time(23, 59, 59))
    has_zones = name != "date" and any(bound.moment.tzinfo for bound in bounds)
    options = []
    for minutes in _OFFSETS if has_zones else (0,):
        zone = timezone(timedelta(minutes=minutes))
        low = max([earliest - datetime.min, *(b.edge(zone) for b in bounds if b.is_lower)])
        high = min([latest - datetime.min, *(b.edge(zone) for b in bounds if not b.is_lower)])
        if name == "date":
            low = timedelta(days=-(-low).days)  # a date stands for its midnight
        if low <= high:
            ends = [(datetime.min + end).isoformat()[_SPELLINGS[name]] for end in (low, high)]
            offsets = [time(tzinfo=zone).isoformat()[8:], *(["Z", "-00:00"] if minutes == 0 else [])]
            rest = Concat((_FRACTION, one_of(offsets)))
            options.append(Concat((_between(*ends), rest if has_zones else ANYTHING)))
    return Either(tuple(options)) if options else Chars(())


class _Keyword:
    """One of the keywords, for the validator."""

    def __init__(self, keyword: str, parent_schema: dict[str, Any], value: Any, schema_path: Any) -> None:
        self._bounds = [bound for bound in date_bounds(parent_schema) if bound.keyword == keyword]

    def validate(self, instance: Any) -> None:
        for bound in self._bounds:
            found = _read(instance)
            if found and (found[0] == "time") == (bound.format == "time") and not bound.admits(found[1]):
                raise ValueError(f"{instance} is not {bound}")


VALIDATORS: dict[str, Any] = {keyword: partial(_Keyword, keyword) for keyword in KEYWORDS}


def _read(text: object) -> tuple[str, datetime] | None:
    with suppress(ValueError):
        if isinstance(text, str) and re.match(r"\d\d:", text):
            return "time", datetime.combine(_DAY, time.fromisoformat(text.upper()))
        if isinstance(text, str) and re.match(r"\d{4}-\d\d-", text):
            return "date" if len(text) == 10 else "date-time", datetime.fromisoformat(text.upper())
    return None


def _between(low: str, high: str) -> Regex:
    """The texts from `low` to `high`, which differ only in their digits."""
    if not low:
        return EMPTY
    if low[0] == high[0]:
        return Concat((Chars(charsets.of(low[0])), _between(low[1:], high[1:])))
    zeros, nines = re.sub(r"\d", "0", low[1:]), re.sub(r"\d", "9", low[1:])
    first, last = ord(low[0]) + (low[1:] != zeros), ord(high[0]) - (high[1:] != nines)
    options = [_between(low, low[0] + nines)] if low[1:] != zeros else []
    options += [_between(high[0] + zeros, high)] if high[1:] != nines else []
    if first <= last:
        rest = (_DIGIT if each == "0" else Chars(charsets.of(each)) for each in zeros)
        options.append(Concat((Chars(((first, last),)), *rest)))
    return Either(tuple(options))
