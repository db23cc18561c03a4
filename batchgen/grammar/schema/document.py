"""A JSON Schema document: its draft, its references and its validator."""

import difflib
import json
import math
from datetime import date, time
from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin

import jsonschema_rs
import numpy as np

from batchgen.errors import JobError
from batchgen.grammar.limits import MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES, MAX_SOURCE_BYTES
from batchgen.grammar.regex.spelling import Dialect
from batchgen.grammar.schema import date_bounds
from batchgen.grammar.schema.dialects import leave_draft_4, standardise
from batchgen.grammar.schema.pattern_reader import PatternReader
from batchgen.grammar.schema.sites import ASSERTIONS, REFERENCES, Site, components, pointer_to, steps_of, walk
from batchgen.grammar.schema.string_formats import INTEGER_FORMATS, OTHER_FORMATS, STRING_FORMATS
from batchgen.grammar.schema.wrappers import unwrapped

_BASE = "https://schema.invalid/root.json"
_DRAFTS: dict[str, tuple[int, Any]] = {
    "2020-12": (jsonschema_rs.Draft202012, jsonschema_rs.Draft202012Validator),
    "2019-09": (jsonschema_rs.Draft201909, jsonschema_rs.Draft201909Validator),
    "draft-07": (jsonschema_rs.Draft7, jsonschema_rs.Draft7Validator),
    "draft-06": (jsonschema_rs.Draft6, jsonschema_rs.Draft6Validator),
    "draft-04": (jsonschema_rs.Draft4, jsonschema_rs.Draft4Validator),
}
_INTRODUCED = {
    "2020-12": ("prefixItems", "$dynamicRef"),
    "2019-09": (
        *("minContains", "maxContains", "dependentRequired", "dependentSchemas", "$recursiveRef"),
        *("unevaluatedItems", "unevaluatedProperties"),
    ),
    "draft-07": ("if",),
    "draft-06": ("const", "contains", "propertyNames"),
}
_ANNOTATIONS = frozenset(
    (
        *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment"),
        *("$defs", "definitions", "title", "description", "default", "examples", "example", "deprecated"),
        *("readOnly", "writeOnly", "discriminator", "nullable"),
    )
)
_EXPECTED = {
    "type": "Use string, integer, number, boolean, array, object or null, or a list of those",
    "required": "List the names once each, beside `properties`, as in required: [name, size]",
}


class SchemaDocument:
    def __init__(self, schema: object, dialect: Dialect = "javascript", *, for_key: bool = False) -> None:
        """`dialect` is that of its patterns, and `for_key` is as for `parse_pattern`."""
        self.source = unwrapped(_plain_copy(schema))
        if not isinstance(self.source, dict | bool):
            raise JobError("schema: expected a JSON Schema, such as {type: object, properties: {...}}")
        self.root = Site("#", _plain_copy(self.source), PatternReader(dialect, for_key=for_key))
        declared = str(self.root.get("$schema", ""))
        standardise(self.root)
        self._draft = self._choose_draft(declared)
        self._bases: dict[str, str] = {}
        self._named: dict[str, Site] = {_BASE: self.root}
        self._index()
        self._registry: jsonschema_rs.Registry | None = None
        self._validators: dict[Site, jsonschema_rs.Validator] = {}
        for site in walk(self.root):
            for keyword in REFERENCES:
                if isinstance(site.get(keyword), str) and not self._is_local(site, keyword):
                    raise self._remote(site, keyword)

    @property
    def ref_hides_siblings(self) -> bool:
        return self._draft.startswith("draft")

    def resolve(self, site: Site, keyword: str) -> Site:
        address, fragment = self._address(site, keyword)
        if address not in self._named:
            raise self._remote(site, keyword)
        fragment = unquote(fragment)
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"{address}#{fragment}"]
            target = self._named[address]
            for step in steps_of(fragment):
                target = target.child(int(step) if isinstance(target.schema, list) else step)
        except (LookupError, ValueError, TypeError) as error:
            raise site.error(keyword, f"names {site.get(keyword)}, which is not in the schema") from error
        if not isinstance(target.schema, dict | bool):
            raise site.error(keyword, f"names {site.get(keyword)}, which is not a schema")
        return target

    def validator(self, site: Site) -> jsonschema_rs.Validator:
        if site not in self._validators:
            try:
                self._validators[site] = self._compile(site)
            except (ValueError, jsonschema_rs.ReferencingError) as error:
                raise _invalid(error) from error
        return self._validators[site]

    def warnings(self) -> tuple[str, ...]:
        """What has no effect on answers, although its author may think that it has."""
        found: dict[str, str] = {}
        for site in walk(self.root):
            for keyword in site.schema:
                if remark := self._remark(site, keyword):
                    found.setdefault(keyword + remark, f"schema: `{keyword}` at {site.pointer} {remark}")
        return tuple(found.values())

    def _remark(self, site: Site, keyword: str) -> str | None:
        if keyword in ASSERTIONS and keyword != "$ref" and site.has("$ref") and self.ref_hides_siblings:
            return f"has no effect beside `$ref` in {self._draft}. Put the two in an `allOf`"
        if keyword in date_bounds.KEYWORDS:
            is_read = any(bound.keyword == keyword for bound in date_bounds.date_bounds(site.schema))
            return None if is_read else "is not a date or time that suits `format`, and is not enforced"
        if keyword == "format":
            name = site.get("format")
            if name in INTEGER_FORMATS and site.get("type") in ("string", "number"):
                return f"names {name}, which holds only `type: integer` to whole numbers. Use `pattern`"
            if name not in STRING_FORMATS and name not in INTEGER_FORMATS and name not in OTHER_FORMATS:
                return f"names the unknown format {name!r}, which is not enforced. Use `pattern`"
        if keyword in ASSERTIONS or keyword in _ANNOTATIONS or keyword.startswith("x-"):
            return None
        if keyword.startswith("content"):
            return "only describes the text, and is not enforced"
        near = difflib.get_close_matches(keyword, sorted(ASSERTIONS), n=1, cutoff=0.8)
        return "is not a JSON Schema keyword and has no effect" + "".join(f". Is it `{k}`?" for k in near)

    def _compile(self, site: Site) -> jsonschema_rs.Validator:
        number, validator_class = _DRAFTS[self._draft]
        options: dict[str, Any] = {
            "validate_formats": True,
            "offline": True,
            "keywords": date_bounds.VALIDATORS,
        }
        if self.root.patterns.dialect == "rust":
            options["pattern_options"] = jsonschema_rs.FancyRegexOptions(syntax="engine")
        validator: jsonschema_rs.Validator
        if site.derived:
            validator = jsonschema_rs.Draft202012Validator(site.schema, **options)
        elif site == self.root:
            validator = validator_class(site.schema, base_uri=_BASE, **options)
        else:
            if self._registry is None:
                self._registry = jsonschema_rs.Registry([(_BASE, self.root.schema)], number, _refuse_fetch)
            reference = {"$ref": f"{_BASE}#{quote(site.pointer[1:])}"}
            validator = validator_class(reference, registry=self._registry, **options)
        return validator

    def _choose_draft(self, declared: str) -> str:
        """The declared draft, or else the newest, among those that know its keywords and find it valid."""
        if "draft-03" in declared:
            raise self.root.error("$schema", "names draft 3. Rewrite the schema in draft 4 or later")
        used, drafts = {keyword for site in walk(self.root) for keyword in site.schema}, list(_DRAFTS)
        # An older draft's validator would pass over a keyword that the reader applies.
        oldest = next((name for name in _INTRODUCED if used.intersection(_INTRODUCED[name])), drafts[-1])
        errors = []
        for name in sorted(drafts[: drafts.index(oldest) + 1], key=lambda name: name not in declared):
            if name != "draft-04":
                leave_draft_4(self.root, is_declared="draft-04" in declared)
            if (error := self._fault(name)) is None:
                return name
            errors.append(error)
        raise errors[0]

    def _fault(self, draft: str) -> JobError | None:
        uri = f"http://json-schema.org/{draft}/schema#"
        uri = uri if draft.startswith("draft") else f"https://json-schema.org/draft/{draft}/schema"
        for site in (self.root, *components(self.root)):
            try:
                if isinstance(site.schema, dict):
                    jsonschema_rs.meta.validate({**site.schema, "$schema": uri})
            except jsonschema_rs.ValidationError as error:
                return _invalid(error, site.pointer)
        return None

    def _index(self) -> None:
        for site in walk(self.root):
            base = self._base(site.pointer)
            name = site.get("id" if self._draft == "draft-04" else "$id")
            anchors = [site.get("$anchor"), site.get("$dynamicAnchor")]
            if isinstance(name, str):
                base, anchor = _join(base, name)
                self._bases[site.pointer] = base
                self._named.setdefault(base, site)
                anchors.append(anchor)
            for anchor in filter(None, anchors):
                self._named.setdefault(f"{base}#{anchor}", site)

    def _base(self, pointer: str) -> str:
        while self._bases and pointer and pointer not in self._bases:
            pointer = pointer.rpartition("/")[0]
        return self._bases.get(pointer, _BASE)

    def _address(self, site: Site, keyword: str) -> tuple[str, str]:
        return _join(self._base(site.pointer), str(site.get(keyword)))

    def _is_local(self, site: Site, keyword: str) -> bool:
        return self._address(site, keyword)[0] in self._named

    def _remote(self, site: Site, keyword: str) -> JobError:
        problem = f"names {site.get(keyword)}, outside this schema. Nothing is fetched: copy it into `$defs`"
        return site.error(keyword, problem)


def _join(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # urljoin would drop a `urn:` base
        return base, reference[1:]
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""


def _refuse_fetch(uri: str) -> Any:
    raise ValueError(f"{uri} is outside this schema, and nothing is fetched")


def _invalid(error: Exception, within: str = "#") -> JobError:
    if isinstance(error, jsonschema_rs.ValidationError) and (path := error.instance_path):
        known = ASSERTIONS | _ANNOTATIONS
        keyword = str(next((step for step in reversed(path) if step in known), path[-1]))
        reason = error.message[:300]
        if keyword in _EXPECTED and keyword in path[-2:]:
            reason = f"it is {json.dumps(error.instance, ensure_ascii=False):.80}. {_EXPECTED[keyword]}"
        return JobError(f"schema: `{keyword}` at {within}{pointer_to(path)} is not valid: {reason}")
    reason = str(error).partition("\n")[0][:300]
    return JobError(f"schema: not a valid JSON Schema: {reason}")


def plain_scalar(value: object) -> object:
    """Python's own value for one of NumPy's. A `float32` keeps the digits that it is printed with."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.integer | np.bool_ | np.str_) else value


def _is_infinite_default(key: object, value: object) -> bool:
    """Pydantic writes these, which JSON cannot hold and no answer depends on."""
    return key == "default" and isinstance(value, float) and not math.isfinite(value)


def _plain_copy(schema: object) -> Any:
    """A copy that holds only JSON, made within the limits on size and depth."""
    values = characters = 0

    def copy(value: Any, path: tuple[str | int, ...]) -> Any:
        nonlocal values, characters
        values += 1
        characters += len(value) if isinstance(value, str) else 0
        if values > MAX_SCHEMA_VALUES or characters > MAX_SOURCE_BYTES:
            limit = f"{MAX_SCHEMA_VALUES:,} values and {MAX_SOURCE_BYTES >> 20} MiB of text"
            raise JobError(f"schema: larger than the limit of {limit}. Keep only the fields that you need")
        if len(path) > MAX_SCHEMA_DEPTH:
            where = f"#{pointer_to(path[:6])}/..."
            raise JobError(
                f"schema: {where} is nested deeper than the limit of {MAX_SCHEMA_DEPTH}. Flatten it"
            )
        if isinstance(value, dict):
            kept = ((key, item) for key, item in value.items() if not _is_infinite_default(key, item))
            return {copy(str(key), path): copy(item, (*path, key)) for key, item in kept}
        value = plain_scalar(value)
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, list | tuple):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str) and (value.isascii() or value.encode(errors="ignore").decode() == value):
            return str.__str__(value)
        if isinstance(value, float) and math.isfinite(value):
            return value
        if value is None or (isinstance(value, int) and value.bit_length() < 1000):
            return value
        shown = "too large a number" if isinstance(value, int) else f"{value!r:.80}"
        raise JobError(f"schema: #{pointer_to(path)} holds {shown}, which cannot be written as JSON")

    return copy(schema, ())
