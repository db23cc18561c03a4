"""Single values as people write them. Each reader gives None for text that is not one."""

import json
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal

_TRUTH = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)
_SIGNS = str.maketrans("\u2212\uff0d\uff0e", "--.")  # a true minus, and full-width ones
_MOST_DIGITS = 400  # beyond any column's range

# Not 01/02/2026, which is January in some countries and February in others.
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y", "%d-%b-%Y")
_CLOCK = re.compile(
    r"(?<![\d:.+-])(\d\d?)((?::\d\d){0,2}(?:\.\d+)?) ?(?:([ap])\.?m\.?)? ?(z|utc|gmt|[+-][\d:]+)?$",
    re.IGNORECASE,
)
_SOME_DAY = "2000-01-02"


def as_text(value: object) -> str:
    """Text as it is, a number as people write it, and anything nested as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():  # as whole numbers beside NULLs are in pandas
        return str(int(value))
    return answer_json(value) if isinstance(value, bool | list | dict | Decimal) else str(value)


def answer_json(value: object) -> str:
    """As the grammar writes it, and with all the digits of a Decimal."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_dump(str(k))}: {answer_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(answer_json, value)) + "]"
    if isinstance(value, Decimal):
        return format(value, "f" if abs(value.adjusted()) < _MOST_DIGITS else "e")
    return _dump(value)


def read_number(text: str) -> Decimal | None:
    with suppress(ArithmeticError):
        number = Decimal(text.translate(_SIGNS))
        if "_" not in text and number.is_finite() and abs(number.adjusted()) < _MOST_DIGITS:
            return number
    return None


def read_truth(text: str) -> bool | None:
    number = read_number(text)
    return bool(number) if number in (0, 1) else _TRUTH.get(text.lower())


def read_moment(text: str) -> datetime | None:
    """A date, with or without a time of day. It keeps its offset, if it has one."""
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    clock = _CLOCK.search(text)
    if clock and not (clock[2].startswith(":") or clock[3]):  # a bare number is part of the date
        clock = None
    day = _read_date(text[: clock.start()].rstrip("T ,") if clock else text)
    with suppress(ValueError):
        return datetime.combine(day, _time_of(clock) if clock else time()) if day else None
    return None


def read_time(text: str) -> time | None:
    """In UTC. A spreadsheet may give a time of day on its first date, around 1900."""
    moment = read_moment(f"{_SOME_DAY} {text}")
    if moment is None and (dated := read_moment(text)) and dated.year <= 1900:
        moment = dated
    return in_utc(moment).time() if moment else None


def in_utc(moment: datetime) -> datetime:
    return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None)


def _read_date(text: str) -> date | None:
    plain = re.sub(r"(?<=\d)(st|nd|rd|th)\b|,", "", text)
    for form in _DATES:
        with suppress(ValueError):
            return datetime.strptime(plain, form).date()
    return None


def _time_of(clock: re.Match[str]) -> time:
    hour, rest, half, zone = int(clock[1]), clock[2], clock[3], clock[4] or ""
    if half:
        if not 1 <= hour <= 12:
            raise ValueError(clock[0])
        hour = hour % 12 + 12 * (half.lower() == "p")
    return time.fromisoformat(f"{hour:02}{rest}{'Z' if zone.isalpha() else zone}")


_dump = json.JSONEncoder(ensure_ascii=False, default=str).encode
