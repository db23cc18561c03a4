"""The subschemas of a JSON Schema, and their places in it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from batchgen.errors import JobError
from batchgen.grammar.schema import date_bounds
from batchgen.grammar.schema.pattern_reader import PatternReader

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
MAPS = ("properties", "patternProperties", "dependencies", "dependentSchemas", "definitions", "$defs")
_NESTED = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems"),
    *("contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
)
ASSERTIONS = frozenset(
    (
        *(*REFERENCES, *MAPS[:4], *_NESTED, "type", "enum", "const", "format", "pattern", "required"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength"),
        *("maxLength", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
        *("minProperties", "maxProperties", "dependentRequired", "x-arrow", "x-quote", *date_bounds.KEYWORDS),
    )
)


@dataclass(frozen=True)
class Site:
    """A subschema and where it is. A `derived` one is made up to say what other keywords imply."""

    pointer: str
    schema: Any = field(compare=False)
    patterns: PatternReader = field(compare=False)  # the document's
    derived: bool = False

    def get(self, keyword: str, default: Any = None) -> Any:
        return self.schema.get(keyword, default) if isinstance(self.schema, dict) else default

    def has(self, keyword: str) -> bool:
        return isinstance(self.schema, dict) and keyword in self.schema

    def child(self, *path: str | int) -> "Site":
        schema = self.schema
        for step in path:
            schema = schema[step]
        return Site(self.pointer + pointer_to(path), schema, self.patterns, self.derived)

    def derive(self, name: str, schema: object) -> "Site":
        return Site(f"{self.pointer}/{name}", schema, self.patterns, derived=True)

    def error(self, keyword: str, problem: str) -> JobError:
        return JobError(f"schema: `{keyword}` at {self.pointer}/{keyword} {problem}")


def pointer_to(path: Any) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def steps_of(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def walk(site: Site) -> Iterator[Site]:
    """Each subschema that is an object, parents first, whether or not the document is valid."""
    if not isinstance(site.schema, dict):
        return
    yield site
    for keyword, value in list(site.schema.items()):
        if keyword in MAPS and isinstance(value, dict):
            for name in value:
                yield from walk(site.child(keyword, name))
        elif keyword in _NESTED and isinstance(value, list):
            for index in range(len(value)):
                yield from walk(site.child(keyword, index))
        elif keyword in _NESTED:
            yield from walk(site.child(keyword))
        elif keyword == "components":
            for component in components(site):
                yield from walk(component)


def components(root: Site) -> list[Site]:
    """OpenAPI's definitions, of which no meta-schema knows."""
    holder = root.get("components")
    names = holder.get("schemas") if isinstance(holder, dict) else None
    return [root.child("components", "schemas", name) for name in names] if isinstance(names, dict) else []
