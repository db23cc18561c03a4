"""Turns a schema document into nodes and shapes."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_NODES, MAX_SHORTEST
from batchgen.grammar.schema import keywords
from batchgen.grammar.schema.arrow_names import checked_type, decimal_pattern
from batchgen.grammar.schema.clauses import Clause, Expander
from batchgen.grammar.schema.document import SchemaDocument
from batchgen.grammar.schema.exclusion import Excluder, Variant, numbers_outside, text_outside
from batchgen.grammar.schema.shapes import (
    Array,
    Constants,
    Extra,
    Object,
    Property,
    SchemaNode,
    Shape,
    Text,
    to_json,
)
from batchgen.grammar.schema.sites import ASSERTIONS, Site
from batchgen.grammar.schema.strings import TooIntricate

_SIMPLE = ("enum", "const", "type", "$ref", "allOf", "anyOf")


def read_schema(document: SchemaDocument) -> SchemaNode:
    return _Reader(document).read()


class _Reader:
    """Makes one node for each distinct set of subschemas, which is what ends a recursion."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._expander = Expander(document)
        self._excluder = Excluder(self._expander)
        self._nodes: dict[Clause, SchemaNode] = {}
        self._unread: deque[tuple[SchemaNode, Clause]] = deque()
        self._texts: dict[Text, Text] = {}
        self._root = SchemaNode("#")

    def read(self) -> SchemaNode:
        self._unread.append((self._root, Clause((self._document.root,))))
        while self._unread:
            self._fill(*self._unread.popleft())
        return self._root

    def _node(self, sites: Sequence[Site], unless: Sequence[Site] = ()) -> SchemaNode:
        key = Clause(tuple(dict.fromkeys(sites)), tuple(unless))
        if key not in self._nodes:
            self._nodes[key] = SchemaNode(sites[0].pointer if sites else "#")
            self._unread.append((self._nodes[key], key))
            if len(self._nodes) > MAX_NODES:
                raise JobError(
                    f"schema: near {self._nodes[key].pointer}, the grammar passes the limit of "
                    f"{MAX_NODES:,} distinct values. Keep only the fields that you need"
                )
        return self._nodes[key]

    def _fill(self, node: SchemaNode, key: Clause) -> None:
        clauses = [clause & Clause(unless=key.unless) for clause in self._expander.expand(key.sites)]
        always = Clause(tuple(self._expander.unconditional(key.sites)))
        node.is_record = any(always.values("properties"))
        # `anyOf: [X, null]` is how an optional X is written, so X speaks for the whole.
        filled = [clause for clause in clauses if keywords.allowed_types(clause) != ["null"]]
        common = [site for site in filled[0].sites if all(site in c.sites for c in filled)] if filled else []
        speaking = always & Clause(tuple(common))
        node.is_record |= any(speaking.values("properties"))
        node.description = str(next(iter(speaking.values("description")), ""))
        for site in (site for clause in clauses for site in clause.sites if site not in speaking.sites):
            values = keywords.listed_values(Clause((site,))) or []
            if len(values) == 1 and (meaning := site.get("description") or site.get("title")):
                node.meanings[to_json(values[0])] = str(meaning)
        for site in speaking.having("x-arrow")[::-1]:
            checked_type(site)
            node.arrow = site.get("x-arrow")
        branches = dict.fromkeys(site for clause in filled for site in clause.having("x-arrow"))
        for site in branches:
            checked_type(site)
        node.branch_arrows = () if node.arrow else tuple(site.get("x-arrow") for site in branches)
        shapes = [shape for clause in clauses for shape in self._shapes(clause, node)]
        for site in (site for clause in filled for site in clause.having("x-quote")):
            if shapes and not any(isinstance(shape, Text) for shape in shapes):
                raise site.error("x-quote", "is for a string with no `enum`. In a list, put it in `items`")
        listed = [text for shape in shapes if isinstance(shape, Constants) for text in shape.texts]
        node.shapes = tuple(dict.fromkeys(shape for shape in shapes if not isinstance(shape, Constants)))
        node.shapes += (Constants(tuple(dict.fromkeys(listed))),) if listed else ()
        named = (k for site in always.sites if isinstance(site.schema, dict) for k in site.schema)
        node.conflict = ", ".join(f"`{k}`" for k in dict.fromkeys(named) if k in ASSERTIONS) or "`false`"

    def _shapes(self, clause: Clause, node: SchemaNode) -> Iterator[Shape]:
        if (values := keywords.listed_values(clause)) is not None:
            yield self._constants(clause, values)
            return
        for type_name in keywords.intended_types(clause):
            if type_name in ("null", "boolean"):
                yield self._constants(clause, [None] if type_name == "null" else [False, True])
            elif (rivals := self._excluder.rivals(clause, type_name)) is None:
                continue
            elif type_name == "object":
                yield from self._objects(clause, rivals, is_root=node is self._root)
            elif type_name == "array":
                yield self._array(clause)
            elif type_name == "string":
                yield from (self._searched(text, node) for text in self._strings(clause, rivals))
            else:
                numbers = keywords.read_numbers(clause, integer=type_name == "integer")
                if not numbers.has_usable_step and (sites := clause.having("multipleOf")):
                    raise sites[0].error(
                        "multipleOf",
                        "cannot be enforced. Use a rounder step, or narrow `minimum` and `maximum`",
                    )
                yield from numbers_outside(numbers, rivals)

    def _constants(self, clause: Clause, values: list[Any]) -> Constants:
        types = keywords.allowed_types(clause)
        values = [value for value in values if _type_of(value) in types]
        for site in clause.sites if values else ():
            if any(keyword in ASSERTIONS and keyword not in _SIMPLE for keyword in site.schema):
                values = [v for v in values if not self._can_fail(site, v) or self._passes(site, v)]
        values = [value for value in values if not any(self._passes(site, value) for site in clause.unless)]
        if "number" not in types:
            values = [int(value) if isinstance(value, float) else value for value in values]
        return Constants(tuple({keywords.identity(value): to_json(value) for value in values}.values()))

    def _can_fail(self, site: Site, value: Any) -> bool:
        """Saves compiling a validator, mostly for the null of a nullable field."""
        return any(site.has(keyword) for keyword in keywords.KEYWORDS[_type_of(value)])

    def _passes(self, site: Site, value: Any) -> bool:
        return (
            site.schema if isinstance(site.schema, bool) else self._document.validator(site).is_valid(value)
        )

    def _strings(self, clause: Clause, rivals: list[Clause]) -> list[Text]:
        return [keywords.as_quote(text, clause) for text in text_outside(self._text(clause), rivals)]

    def _text(self, clause: Clause) -> Text:
        for site in clause.having("x-arrow"):
            if pa.types.is_decimal(arrow_type := checked_type(site)):
                clause &= Clause((site.derive("x-arrow", {"pattern": decimal_pattern(arrow_type)}),))
        return keywords.read_text(clause)

    def _searched(self, text: Text, node: SchemaNode) -> Text:
        """Its shortest member is found here, where the work counts towards the whole schema's limit."""
        text, root = self._texts.setdefault(text, text), self._document.root
        try:
            if text.strings.min_length <= MAX_SHORTEST:
                text.strings.complete(effort=root.patterns.effort)
        except TooIntricate as error:
            raise keywords.too_intricate(root, node.pointer) from error
        return text

    def _array(self, clause: Clause) -> Array:
        low, high = keywords.count_bounds(clause, "Items")
        length = keywords.tuple_length(clause)
        first = [keywords.item_sites(clause, index) for index in range(length)]
        rest = keywords.item_sites(clause, length)
        shunned = []
        # The items that `contains` asks for are written first, after any fixed positions.
        for site in clause.having("contains"):
            wanted = int(site.get("minContains", 1))
            if wanted > MAX_SHORTEST:
                raise site.error("minContains", f"is above the limit of {MAX_SHORTEST:,}. Lower it")
            if length == 0 and len(clause.having("contains")) == 1:
                first += [[*rest, site.child("contains")]] * wanted
                shunned += [site.child("contains")] if site.get("maxContains") == wanted else []
            low = max(low, wanted)
        # A tuple gets no further items unless the schema asks for them.
        is_open = bool(rest) or length == 0 or low > length or bool(clause.having("contains"))
        nodes = tuple(self._node(sites) for sites in first)
        return Array(
            nodes,
            self._node(rest, shunned) if is_open else None,
            low,
            high,
            any(clause.values("uniqueItems")),
        )

    def _objects(self, clause: Clause, rivals: list[Clause], *, is_root: bool) -> Iterator[Object]:
        low, high = keywords.count_bounds(clause, "Properties")
        listed = [name for each in clause.values("properties") for name, s in each.items() if s is not False]
        names = list(dict.fromkeys(listed + [name for each in clause.values("required") for name in each]))
        banned = [name for each in clause.values("properties") for name, s in each.items() if s is False]
        name_rules = [site.child("propertyNames") for site in clause.having("propertyNames")]
        # At the top, the listed properties are the columns, and nothing else would have a place to go.
        has_room = not (is_root and listed) or low > len(names)
        is_free = low > len(names) or not (listed or any(clause.values("patternProperties")))
        is_open = has_room and bool(self._extras(clause, names + banned, name_rules, is_free))
        for variant in self._excluder.objects(clause, names, rivals, is_open=is_open):
            properties = tuple(
                Property(name, self._member(clause, name, variant, name_rules), name in variant.present)
                for name in names
                if name not in variant.absent
            )
            taken = names + banned + sorted(variant.absent)
            yield Object(
                properties, self._extras(clause, taken, name_rules, is_free) if is_open else (), low, high
            )

    def _member(self, clause: Clause, name: str, variant: Variant, name_rules: list[Site]) -> SchemaNode:
        for rule in name_rules:
            if not self._passes(rule, name):
                return self._node([rule.derive("unmet", False)])
        failing = sorted(
            (site for key, site in variant.failing if key == name), key=lambda site: site.pointer
        )
        return self._node(keywords.member_sites(clause, name), failing)

    def _extras(
        self, clause: Clause, taken: list[str], name_rules: list[Site], is_free: bool
    ) -> tuple[Extra, ...]:
        """A new key matches exactly one of the patterns or none, so that its value has one schema."""
        root = self._document.root
        patterns = {
            source: site.child("patternProperties", source).derive("key", {"pattern": source})
            for site in clause.having("patternProperties")
            for source in site.get("patternProperties")
        }
        rules = [root.derive("key", {"type": "string"}), *name_rules]
        unless = [root.derive(f"keys {to_json(taken)}", {"enum": taken})] if taken else []
        extras = []
        for source in [*patterns, None]:
            values = [
                site.child("patternProperties", source)
                if source is not None and source in site.get("patternProperties", {})
                else site.child("additionalProperties")
                for site in clause.sites
                if source in site.get("patternProperties", {}) or site.has("additionalProperties")
            ] or [site.child("unevaluatedProperties") for site in clause.having("unevaluatedProperties")]
            if (values or is_free) and all(site.schema is not False for site in values):
                own = [] if source is None else [patterns[source]]
                others = [site for other, site in patterns.items() if other != source]
                extras.append(Extra(self._node(rules + own, unless + others), self._node(values)))
        return tuple(extras)


def _type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array"}
    return names.get(type(value), "object")
