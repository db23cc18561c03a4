"""The `x-arrow` keyword: the types that it can name, and what each asks of the values."""

import re
from dataclasses import replace
from fractions import Fraction

import pyarrow as pa

from batchgen.grammar.schema.numbers import Numbers
from batchgen.grammar.schema.sites import Site
from batchgen.grammar.schema.string_formats import INTEGER_FORMATS

_DECIMAL = re.compile(r"decimal(?:128)?\(\s*(\d{1,2})\s*,\s*(\d{1,2})\s*\)")
_LARGEST_FLOAT32 = Fraction(34 * 10**37)
_NAMED = {
    **{name: pa.type_for_alias(name) for name in INTEGER_FORMATS},
    **{name: pa.type_for_alias(name) for name in ("float32", "float64", "bool", "string", "large_string")},
    "date32": pa.date32(),
    "time64": pa.time64("us"),
    "timestamp": pa.timestamp("us", "UTC"),
    "json": pa.string(),
}
_FORMATS = {"date32": "date", "time64": "time", "timestamp": "date-time"}


def named_type(name: object) -> pa.DataType | None:
    if (
        (match := _DECIMAL.fullmatch(str(name)))
        and int(match[2]) <= int(match[1])
        and 0 < int(match[1]) <= 38
    ):
        return pa.decimal128(int(match[1]), int(match[2]))
    return _NAMED.get(str(name))


def checked_type(site: Site) -> pa.DataType:
    if (arrow_type := named_type(site.get("x-arrow"))) is None:
        known = ", ".join(["decimal(P,S) with S <= P <= 38", *_NAMED])
        raise site.error("x-arrow", f"names the unknown type {site.get('x-arrow')!r}. Use one of {known}")
    return arrow_type


def implied_format(site: Site) -> str | None:
    return _FORMATS.get(str(site.get("x-arrow")))


def decimal_pattern(arrow_type: pa.DataType) -> str:
    """A decimal written inside a string, as Pydantic's `Decimal` may be."""
    whole = arrow_type.precision - arrow_type.scale
    digits = f"(0|[1-9][0-9]{{0,{whole - 1}}})" if whole else "0"
    return f"^-?{digits}" + rf"(\.[0-9]{{1,{arrow_type.scale}}})?" * bool(arrow_type.scale) + "$"


def constrain_numbers(numbers: Numbers, name: str) -> Numbers:
    arrow_type = named_type(name)
    if bounds := INTEGER_FORMATS.get(name):
        return replace(numbers, integer=True).above(Fraction(bounds[0])).below(Fraction(bounds[1]))
    if arrow_type and pa.types.is_decimal(arrow_type):
        limit = Fraction(10 ** (arrow_type.precision - arrow_type.scale))
        numbers = numbers.above(-limit, exclusive=True).below(limit, exclusive=True)
        return numbers.multiple_of(Fraction(1, 10**arrow_type.scale))
    if name == "float32":
        return numbers.above(-_LARGEST_FLOAT32).below(_LARGEST_FLOAT32)
    return numbers
