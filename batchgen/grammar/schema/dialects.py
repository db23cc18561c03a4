"""Respells what OpenAPI, old drafts and schema generators write, so that the reader and the validator agree.

Each function changes a working copy in place, and keeps its meaning.
"""

from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

from batchgen.grammar.regex.spelling import Dialect, strict_spelling
from batchgen.grammar.schema.sites import ASSERTIONS, REFERENCES, Site, components, pointer_to, steps_of, walk

_ANNOTATION_TYPES = {"examples": list, "deprecated": bool, "readOnly": bool, "writeOnly": bool}
_FLAGS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_URI_CHARACTERS = "%/#:?@!$&'()*+,;="


def standardise(root: Site) -> None:
    _drop_unused_components(root)
    moved: set[int] = set()
    for site in walk(root):
        schema = site.schema
        schema.pop("$schema", None)  # an unknown one would be fetched
        if isinstance(types := site.get("type"), list):  # YAML's `[string, null]` has no quotes
            schema["type"] = ["null" if name is None else name for name in types]
        elif isinstance(types, str):  # Gemini's are in capitals
            schema["type"] = types.lower() if types.isupper() else types
        _mend_annotations(schema)
        _respell_patterns(schema, root.patterns.dialect)
        _leave_date_flags(schema)
        for keyword in (*REFERENCES, "$id"):
            if isinstance(schema.get(keyword), str):  # generators name definitions such as `Page[Item]`
                schema[keyword] = quote(schema[keyword], safe=_URI_CHARACTERS)
        if _apply_nullable(schema):
            moved.add(id(schema))
    for site in walk(root) if moved else ():
        if isinstance(reference := site.get("$ref"), str) and reference.startswith("#/"):
            site.schema["$ref"] = _redirected(reference, root.schema, moved)


def leave_draft_4(root: Site, *, is_declared: bool) -> None:
    """Draft 4 and OpenAPI 3.0 have flags beside the bounds, where later drafts have bounds of their own."""
    schemas = [site.schema for site in walk(root)]
    has_ids = is_declared or any(isinstance(each.get(flag), bool) for each in schemas for flag in _FLAGS)
    for schema in schemas:
        for flag, bound in _FLAGS.items():
            if schema.get(flag) is False:
                del schema[flag]
            elif schema.get(flag) is True and bound in schema:
                schema[flag] = schema.pop(bound)
        if has_ids and isinstance(schema.get("id"), str):
            schema.setdefault("$id", quote(schema.pop("id"), safe=_URI_CHARACTERS))


def _drop_unused_components(root: Site) -> None:
    """An API's other definitions may refer to other files, or be invalid."""
    if not (unused := {site.pointer: site for site in components(root)}):
        return
    used = [replace(root, schema={key: value for key, value in root.schema.items() if key != "components"})]
    used += [unused.pop(at) for at, site in list(unused.items()) if site.has("$id") or site.has("$anchor")]
    for part in used:
        for site in walk(part):
            target = "#" + "/".join(unquote(str(site.get("$ref"))).partition("#")[2].split("/")[:4])
            used += [unused.pop(target)] if target in unused else []
    schemas = root.schema["components"]["schemas"]
    for name in list(schemas):
        if root.child("components", "schemas", name).pointer in unused:
            del schemas[name]


def _mend_annotations(schema: dict[str, Any]) -> None:
    """One that has the wrong type would make the schema invalid, or valid only in an old draft."""
    for keyword, kind in _ANNOTATION_TYPES.items():
        if not isinstance(schema.get(keyword), kind):
            schema.pop(keyword, None)
    for keyword in ("title", "description", "$comment"):
        if schema.get(keyword) is None:
            schema.pop(keyword, None)
        elif isinstance(schema[keyword], int | float):
            schema[keyword] = str(schema[keyword])


def _leave_date_flags(schema: dict[str, Any]) -> None:
    """Early versions of Ajv have flags beside a date's bounds, as draft 4 has beside a number's."""
    for end in ("Minimum", "Maximum"):
        flag, bound = f"formatExclusive{end}", f"format{end}"
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _respell_patterns(schema: dict[str, Any], dialect: Dialect) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = strict_spelling(schema["pattern"], dialect)
    if isinstance(patterns := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {
            strict_spelling(source, dialect): each for source, each in patterns.items()
        }


def _apply_nullable(schema: dict[str, Any]) -> bool:
    """Say OpenAPI's `nullable: true` in standard keywords. Returns whether they moved into an `anyOf`."""
    if schema.pop("nullable", None) is not True:
        return False
    if any(
        keyword in schema for keyword in (*REFERENCES, "allOf", "anyOf", "oneOf", "not", "const", "if")
    ) or ("type" not in schema and "enum" not in schema):
        moved = {key: schema.pop(key) for key in list(schema) if key in ASSERTIONS and key != "x-arrow"}
        schema["anyOf"] = [moved, {"type": "null"}]
        return True
    types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type")
    if isinstance(types, list) and "null" not in types:
        schema["type"] = [*types, "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)
    return False


def _redirected(reference: str, place: Any, moved: set[int]) -> str:
    """The same target, where a pointer passes through a schema whose keywords have moved."""
    steps: list[str] = []
    try:
        for step in steps_of(unquote(reference)):
            if id(place) in moved and step in place["anyOf"][0]:
                steps, place = [*steps, "anyOf", "0"], place["anyOf"][0]
            steps, place = [*steps, step], place[int(step) if isinstance(place, list) else step]
    except (LookupError, ValueError, TypeError):
        return reference
    return "#" + quote(pointer_to(steps))
