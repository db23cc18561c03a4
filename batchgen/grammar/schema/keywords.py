"""Reads the plain keywords of one clause, for each type of value."""

import json
import re
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_PATTERN_STEPS, MAX_SCHEMA_PATTERN_STEPS
from batchgen.grammar.regex.patterns import Pattern, parse_pattern
from batchgen.grammar.schema import date_bounds
from batchgen.grammar.schema.arrow_names import constrain_numbers, implied_format
from batchgen.grammar.schema.clauses import Clause
from batchgen.grammar.schema.numbers import Numbers, exact
from batchgen.grammar.schema.shapes import Text
from batchgen.grammar.schema.sites import Site
from batchgen.grammar.schema.string_formats import INTEGER_FORMATS, STRING_FORMATS
from batchgen.grammar.schema.strings import Strings, TooIntricate

_UNBOUNDED = 100_000  # no answer is this long, so a larger maximum would only cost time

KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "string": ("minLength", "maxLength", "pattern", "format", *date_bounds.KEYWORDS),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "integer": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "boolean": (),
    "null": (),
}


def allowed_types(clause: Clause) -> list[str]:
    """Where `number` is in the list, `integer` is too."""
    types = list(KEYWORDS)
    for value in clause.values("type"):
        named = [value] if isinstance(value, str) else value
        types = [name for name in types if name in named or (name == "integer" and "number" in named)]
    return types


def intended_types(clause: Clause) -> list[str]:
    """Without `type`, a schema with `properties` means an object, though it forbids nothing else."""
    types = allowed_types(clause)
    if not clause.having("type"):
        types = [name for name in types if constrains(clause, name)] or types
        types = ["string"] if "string" in types and clause.having("x-quote") else types
    return [name for name in types if name != "integer" or "number" not in types]


def constrains(clause: Clause, type_name: str) -> bool:
    return any(site.has(keyword) for site in clause.sites for keyword in KEYWORDS[type_name])


def listed_values(clause: Clause) -> list[Any] | None:
    """The values that every `enum` and `const` allows. None when there is neither."""
    lists = clause.values("enum") + [[value] for value in clause.values("const")]
    if not lists:
        return None
    others = [{identity(value) for value in values} for values in lists[1:]]
    return [value for value in lists[0] if all(identity(value) in other for other in others)]


def identity(value: Any) -> str:
    """Equal for equal JSON values: 1 is 1.0, and is not true."""
    text = json.dumps(value, sort_keys=True)
    return text if isinstance(value, str) else re.sub(r"(?<=\d)\.0(?=[,\]}]|$)", "", text)


def count_bounds(clause: Clause, noun: str) -> tuple[int, int | None]:
    most = min(clause.values(f"max{noun}"), default=_UNBOUNDED)
    return int(max(clause.values(f"min{noun}"), default=0)), int(most) if most < _UNBOUNDED else None


def read_numbers(clause: Clause, *, integer: bool) -> Numbers:
    numbers = Numbers(integer=integer)
    for site in clause.sites:
        # Draft 4 has flags beside the bounds where later drafts have bounds of their own.
        low, high = site.get("exclusiveMinimum"), site.get("exclusiveMaximum")
        if site.has("minimum"):
            numbers = numbers.above(exact(site.get("minimum")), exclusive=low is True)
        if site.has("maximum"):
            numbers = numbers.below(exact(site.get("maximum")), exclusive=high is True)
        if type(low) in (int, float):
            numbers = numbers.above(exact(low), exclusive=True)
        if type(high) in (int, float):
            numbers = numbers.below(exact(high), exclusive=True)
        if site.has("multipleOf"):
            numbers = numbers.multiple_of(exact(site.get("multipleOf")))
        if bounds := INTEGER_FORMATS.get(site.get("format")):
            numbers = numbers.above(Fraction(bounds[0])).below(Fraction(bounds[1]))
        if site.has("x-arrow"):
            numbers = constrain_numbers(numbers, str(site.get("x-arrow")))
    return numbers


def read_text(clause: Clause) -> Text:
    low, high = count_bounds(clause, "Length")
    strings = Strings(min_length=low, max_length=high)
    for site in clause.having("pattern"):
        strings = matching(strings, read_pattern(site, "pattern", site.get("pattern")))
    names = clause.values("format") + [implied_format(site) for site in clause.having("x-arrow")]
    formats = [name for name in dict.fromkeys(names) if name in STRING_FORMATS]
    bounds = tuple(bound for site in clause.sites for bound in date_bounds.date_bounds(site.schema))
    formats = formats or [bound.format for bound in bounds[:1]]
    for name in formats:
        strings = matching(strings, _format_pattern(name))
        if bounds and name in ("date", "time", "date-time"):
            site = next(site for site in clause.sites if any(date_bounds.date_bounds(site.schema)))
            try:
                strings = replace(strings, required=(*strings.required, site.patterns.within(name, bounds)))
            except TooIntricate as error:
                raise too_intricate(site, site.pointer) from error
    patterns = tuple(clause.values("pattern"))
    return Text(strings, formats[0] if formats else None, patterns, tuple(map(str, bounds)))


def as_quote(text: Text, clause: Clause) -> Text:
    """With the column that `x-quote` names, if the clause has one."""
    for site in clause.having("x-quote"):
        if not isinstance(column := site.get("x-quote"), str) or not column:
            raise site.error("x-quote", "should be the name of the column to quote, such as `x-quote: text`")
        if text.quote not in (None, column):
            raise site.error("x-quote", f"names `{column}` for a string that quotes `{text.quote}`. Keep one")
        if text.strings.required or text.strings.forbidden:
            raise site.error("x-quote", "excludes `pattern`, `format` and `not`. Test the quote in a `check`")
        text = replace(text, quote=column)
    return text


def matching(strings: Strings, pattern: Pattern) -> Strings:
    return replace(
        strings,
        required=tuple(dict.fromkeys(strings.required + pattern.required)),
        forbidden=strings.forbidden + pattern.forbidden,
    )


def read_pattern(site: Site, keyword: str, source: str) -> Pattern:
    try:
        return site.patterns.read(source)
    except TooIntricate as error:
        raise too_intricate(site, site.pointer) from error
    except ValueError as error:
        raise site.error(keyword, f"is not a regular expression that can be used: {error}") from error


def matches(site: Site, source: str, name: str) -> bool:
    """Whether a key of `patternProperties` applies to a property."""
    try:
        strings = matching(Strings(), read_pattern(site, "patternProperties", source))
        return strings.holds(name, site.patterns.effort)
    except TooIntricate as error:
        raise too_intricate(site, site.pointer) from error


def too_intricate(site: Site, pointer: str) -> JobError:
    if site.patterns.effort.left < 0:
        return JobError(
            f"schema: near {pointer}, patterns and bounds on dates together pass the limit of "
            f"{MAX_SCHEMA_PATTERN_STEPS:,} steps of work. Use fewer or simpler ones"
        )
    return JobError(
        f"schema: no text was found, within the limit of {MAX_PATTERN_STEPS:,} steps, that meets `pattern` "
        f"at {pointer} together with the other keywords there. Simplify the pattern"
    )


@cache
def _format_pattern(name: str) -> Pattern:
    return parse_pattern(STRING_FORMATS[name], search=False)


def member_sites(clause: Clause, name: str) -> list[Site]:
    """The subschemas that apply to one property."""
    found: list[Site] = []
    for site in clause.sites:
        own = [site.child("properties", name)] if name in site.get("properties", {}) else []
        patterns = site.get("patternProperties", {})
        own += [site.child("patternProperties", p) for p in patterns if matches(site, p, name)]
        found += own or ([site.child("additionalProperties")] if site.has("additionalProperties") else [])
    return found or [site.child("unevaluatedProperties") for site in clause.having("unevaluatedProperties")]


def item_sites(clause: Clause, index: int) -> list[Site]:
    """The subschemas that apply to one position of an array."""
    found = []
    for site in clause.sites:
        first, rest = ("items", "additionalItems") if _is_old_tuple(site) else ("prefixItems", "items")
        if index < len(site.get(first, ())):
            found.append(site.child(first, index))
        elif site.has(rest):
            found.append(site.child(rest))
    return found or [site.child("unevaluatedItems") for site in clause.having("unevaluatedItems")]


def tuple_length(clause: Clause) -> int:
    return max(
        (len(site.get("items" if _is_old_tuple(site) else "prefixItems", ())) for site in clause.sites),
        default=0,
    )


def _is_old_tuple(site: Site) -> bool:
    return isinstance(site.get("items"), list)
