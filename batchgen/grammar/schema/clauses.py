"""Multiplies out references, unions and conditions into alternatives that have none."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_EXPANSIONS, MAX_SCHEMA_DEPTH, MAX_VARIANTS
from batchgen.grammar.schema.document import SchemaDocument
from batchgen.grammar.schema.sites import REFERENCES, Site


@dataclass(frozen=True)
class Clause:
    """Values that meet the plain keywords of all `sites`, and are valid under none of `unless`."""

    sites: tuple[Site, ...] = ()
    unless: tuple[Site, ...] = ()

    def __and__(self, other: "Clause") -> "Clause":
        return Clause(
            tuple(dict.fromkeys(self.sites + other.sites)), tuple(dict.fromkeys(self.unless + other.unless))
        )

    def values(self, keyword: str) -> list[Any]:
        return [site.schema[keyword] for site in self.sites if site.has(keyword)]

    def having(self, keyword: str) -> list[Site]:
        return [site for site in self.sites if site.has(keyword)]


class Expander:
    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._known: dict[Site, list[Clause]] = {}
        # The validator remembers nothing, so it visits a subschema once for every way to reach it.
        self._visits: Counter[Site] = Counter()
        self._open: list[Site] = []
        self._work = 0

    def spend(self, work: int, pointer: str) -> None:
        self._work += work
        if self._work > MAX_EXPANSIONS:
            raise _too_many(pointer)

    def expand(self, sites: Sequence[Site]) -> list[Clause]:
        clauses = [Clause()]
        for site in sites:
            clauses = self._combine(clauses, self._expand(site), site)
        return clauses

    def unconditional(self, sites: Sequence[Site]) -> list[Site]:
        """The sites, and all that they bring in through `$ref` and `allOf`."""
        found = dict.fromkeys(sites)
        queue = list(found)
        for site in queue:
            for part in self._parts(site):
                if part not in found:
                    found[part] = None
                    queue.append(part)
        return queue

    def _parts(self, site: Site) -> Iterator[Site]:
        yield from (self._document.resolve(site, keyword) for keyword in REFERENCES if site.has(keyword))
        if not self._is_bare_ref(site):
            yield from (site.child("allOf", index) for index in range(len(site.get("allOf", ()))))

    def _is_bare_ref(self, site: Site) -> bool:
        return site.has("$ref") and self._document.ref_hides_siblings

    def _expand(self, site: Site) -> list[Clause]:
        if isinstance(site.schema, bool):
            return [Clause()] if site.schema else []
        if site not in self._known:
            self._known[site] = self._multiply_out(site)
        if self._open:
            self._visits[self._open[-1]] += 1 + self._visits[site]
            if self._visits[self._open[-1]] > MAX_EXPANSIONS:
                raise _too_many(site.pointer)
        return self._known[site]

    def _multiply_out(self, site: Site) -> list[Clause]:
        if site in self._open:
            raise self._open[-1].error("$ref", "leads back to itself. Recurse inside a property or an item")
        if len(self._open) > MAX_SCHEMA_DEPTH:
            raise site.error("$ref", f"ends a chain longer than the limit of {MAX_SCHEMA_DEPTH}. Shorten it")
        self._open.append(site)
        clauses = [Clause() if self._is_bare_ref(site) else Clause((site,))]
        for part in self._parts(site):
            clauses = self._combine(clauses, self._expand(part), site)
        for options in [] if self._is_bare_ref(site) else self._unions(site):
            clauses = self._combine(clauses, options, site)
        self._open.pop()
        return clauses

    def _unions(self, site: Site) -> Iterator[list[Clause]]:
        for keyword in ("anyOf", "oneOf"):
            if branches := [site.child(keyword, index) for index in range(len(site.get(keyword, ())))]:
                exclusive = keyword == "oneOf" and len(branches) <= MAX_VARIANTS
                yield [
                    clause & Clause(unless=tuple(b for b in branches if b is not branch) if exclusive else ())
                    for branch in branches
                    for clause in self._expand(branch)
                ]
        if site.has("not"):
            self._expand(site.child("not"))  # finds a loop, on which the validator would never end
            yield [Clause(unless=(site.child("not"),))]
        if site.has("if"):
            then, otherwise = ([site.child(key)] if site.has(key) else [] for key in ("then", "else"))
            failing = Clause(unless=(site.child("if"),))
            yield self.expand([site.child("if"), *then]) + [c & failing for c in self.expand(otherwise)]
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in site.get(keyword, {}).items():
                rule = site.child(keyword, name)
                present = [
                    rule.derive(
                        "present", {"required": [name, *needs] if isinstance(needs, list) else [name]}
                    )
                ]
                present += [] if isinstance(needs, list) else [rule]
                yield [*self.expand(present), Clause((rule.derive("absent", {"properties": {name: False}}),))]

    def _combine(self, clauses: list[Clause], options: list[Clause], site: Site) -> list[Clause]:
        if min(len(clauses), len(options)) > 1 and len(clauses) * len(options) > MAX_VARIANTS:
            return clauses  # the grammar gets looser, and the validator still has the last word
        self.spend(_size(clauses) * len(options) + _size(options) * len(clauses), site.pointer)
        return list(dict.fromkeys(clause & option for clause in clauses for option in options))


def _size(clauses: list[Clause]) -> int:
    return sum(len(clause.sites) + len(clause.unless) // 2 for clause in clauses)


def _too_many(pointer: str) -> JobError:
    return JobError(
        f"schema: near {pointer}, `$ref`, `allOf`, `anyOf` and `oneOf` multiply out to more than the limit "
        f"of {MAX_EXPANSIONS:,} subschemas. Use fewer unions"
    )
