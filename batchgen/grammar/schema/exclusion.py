"""Narrows a clause to values that fail another schema: `not`, `else`, and the other branches of `oneOf`.

What cannot be narrowed here is left as it is, and the validator checks the finished answer.
"""

from dataclasses import dataclass, replace
from typing import Any

from batchgen.grammar.schema import keywords
from batchgen.grammar.schema.clauses import Clause, Expander
from batchgen.grammar.schema.numbers import Numbers, exact
from batchgen.grammar.schema.shapes import Text
from batchgen.grammar.schema.sites import Site
from batchgen.grammar.schema.strings import one_of

_MAX_SPLITS = 16


@dataclass(frozen=True)
class Variant:
    """Demands on an object's properties, beyond those of its clause."""

    present: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()
    failing: frozenset[tuple[str, Site]] = frozenset()


class Excluder:
    def __init__(self, expander: Expander) -> None:
        self._expander = expander

    def rivals(self, clause: Clause, type_name: str) -> list[Clause] | None:
        """The clauses that a value of this type must fail. None when every such value passes one."""
        rivals = []
        for site in clause.unless:
            for rival in self._expander.expand([site]):
                types = keywords.allowed_types(rival)
                if type_name not in types and not (type_name == "number" and "integer" in types):
                    continue
                if (
                    rival.unless
                    and keywords.listed_values(rival) is None
                    and not keywords.constrains(rival, type_name)
                ):
                    continue  # a double negative
                if (
                    type_name in types
                    and keywords.listed_values(rival) is None
                    and not keywords.constrains(rival, type_name)
                ):
                    return None
                rivals.append(rival)
        self._expander.spend(len(rivals) // 8, clause.unless[0].pointer if clause.unless else "#")
        return rivals

    def objects(
        self, clause: Clause, names: list[str], rivals: list[Clause], *, is_open: bool
    ) -> list[Variant]:
        required = frozenset(name for names in clause.values("required") for name in names)
        variants = [Variant(present=required)]
        for rival in rivals:
            if keywords.listed_values(rival) is not None:
                continue
            split = [
                narrower
                for variant in variants
                for narrower in self._escapes(clause, variant, rival, names, is_open)
            ]
            if len(split := list(dict.fromkeys(split))) <= _MAX_SPLITS:
                variants = split
        return variants

    def _escapes(
        self, clause: Clause, variant: Variant, rival: Clause, names: list[str], is_open: bool
    ) -> list[Variant]:
        """The ways for an object to fail `rival`: by lacking a property, or by the value of one."""
        needed = list(dict.fromkeys(name for listed in rival.values("required") for name in listed))
        if any(name in variant.absent or not (is_open or name in names) for name in needed):
            return [variant]
        ways = [
            replace(variant, absent=variant.absent | {name}) for name in needed if name not in variant.present
        ]
        for name in names:
            own = keywords.member_sites(clause, name)
            for site in keywords.member_sites(rival, name):
                if name in variant.absent or any(site.schema == mine.schema for mine in own):
                    continue
                if not self._disjoint(own, site):
                    failing = variant.failing | {(name, site)}
                    ways.append(replace(variant, present=variant.present | {name}, failing=failing))
                elif name in variant.present or name in needed:
                    return [variant]
                else:
                    ways.append(replace(variant, present=variant.present | {name}))
        counted = ("minProperties", "maxProperties", "propertyNames")
        by_extras = is_open and (
            any(rival.having(key) for key in ("additionalProperties", "patternProperties"))
            or any(name not in names for listed in rival.values("properties") for name in listed)
        )
        return [variant] if by_extras or any(rival.having(key) for key in counted) else ways

    def _disjoint(self, sites: list[Site], other: Site) -> bool:
        clauses = self._expander.expand([*sites, other])
        return all(not keywords.allowed_types(c) or keywords.listed_values(c) == [] for c in clauses)


def numbers_outside(numbers: Numbers, rivals: list[Clause]) -> list[Numbers]:
    pieces = [numbers]
    for rival in rivals:
        if (values := keywords.listed_values(rival)) is not None:
            points = [exact(value) for value in values if type(value) in (int, float)]
            holes = [Numbers().above(point).below(point) for point in points[:_MAX_SPLITS]]
        else:
            holes = [keywords.read_numbers(rival, integer="number" not in keywords.allowed_types(rival))]
        for hole in holes:
            pieces = [rest for piece in pieces for rest in _around(piece, hole) if rest.simplest()]
    return pieces


def _around(piece: Numbers, hole: Numbers) -> list[Numbers]:
    if hole.step and not (piece.step and piece.step % hole.step == 0):
        return [piece]
    rest = [replace(piece, with_point=True)] if hole.integer and not piece.integer else []
    rest += [piece.below(hole.low[0], exclusive=not hole.low[1])] if hole.low else []
    return rest + ([piece.above(hole.high[0], exclusive=not hole.high[1])] if hole.high else [])


def _is_loose(site: Site) -> bool:
    """Whether its pattern's tree matches too much, so that ruling the tree out would rule out too much."""
    return not site.patterns.for_key and not keywords.read_pattern(site, "pattern", site.get("pattern")).exact


def text_outside(text: Text, rivals: list[Clause]) -> list[Text]:
    pieces = [text.strings]
    for rival in rivals:
        values: list[Any] | None = keywords.listed_values(rival)
        if values is not None:
            if labels := [value for value in values if isinstance(value, str)]:
                pieces = [replace(piece, forbidden=(*piece.forbidden, one_of(labels))) for piece in pieces]
            continue
        if any(_is_loose(site) for site in rival.having("pattern")):
            continue
        hole = keywords.read_text(rival).strings
        rest = []
        for piece in pieces:
            rest += [replace(piece, forbidden=(*piece.forbidden, regex)) for regex in hole.required]
            rest += [replace(piece, required=(*piece.required, regex)) for regex in hole.forbidden]
            if hole.min_length > piece.min_length:
                most = hole.min_length - 1
                rest.append(
                    replace(
                        piece, max_length=most if piece.max_length is None else min(most, piece.max_length)
                    )
                )
            if hole.max_length is not None:
                rest.append(replace(piece, min_length=max(piece.min_length, hole.max_length + 1)))
        pieces = rest if len(rest) <= _MAX_SPLITS else pieces
    return [replace(text, strings=piece) for piece in pieces]
