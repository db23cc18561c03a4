"""Schemas as OpenAPI, old drafts and generators spell them."""

import pytest

from batchgen.errors import JobError
from tests.grammar.driver import can_write, load, obj

TEXT = {"type": "string"}
POSITIVE = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))
EITHER = {"oneOf": [obj(k={"const": "a"}), obj(k={"const": "b"})]}
BOTH = {"type": "array", "allOf": [{"contains": {"const": "a"}}, {"contains": {"const": "b"}}]}


def api(**schemas):
    return {"$ref": "#/components/schemas/P", "components": {"schemas": schemas}}


def defined(reference, **definitions):
    return obj(v={"$ref": reference}) | {"$defs": definitions}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (obj(p=POSITIVE, a=BOTH), '{"p": 1, "a": ["a", "b"]}', '{"p": 1, "a": ["c", "c"]}'),
        (obj(p=POSITIVE, e=EITHER), '{"p": 1, "e": {"k": "b"}}', '{"p": 0, "e": {"k": "b"}}'),
        (EITHER | {"examples": "one", "description": None}, '{"k": "b"}', '{"k": "c"}'),
        (EITHER | DRAFT_4, '{"k": "a"}', '{"k": "c"}'),
        (DRAFT_4 | obj(a={"id": "#n", "const": 1}, b={"$ref": "#n"}), '{"a": 1, "b": 1}', '{"a": 1, "b": 2}'),
        (DRAFT_7 | {"type": "array", "prefixItems": [TEXT], "items": False}, '["a"]', '["a", "b"]'),
        (DRAFT_7 | {"type": "array", "contains": {"const": 1}, "maxContains": 2}, "[1, 1]", "[1, 1, 1]"),
        (api(P=obj(v={"$ref": "#/components/schemas/Q"}), Q=POSITIVE), '{"v": 1}', '{"v": 0}'),
        (api(P=TEXT, Unused={"$ref": "other.yaml#/A", "maxLength": "9"}), '"a"', "1"),
        (TEXT | {"pattern": r"^[\w-\.]+@([\w-]+\.)+[\w-]{2,4}$"}, '"a-b.c@d.org"', '"a,b@d.org"'),
        (TEXT | {"pattern": r"^\<a\>$"}, '"<a>"', '"a"'),
        ({"type": "object", "patternProperties": {r"^[\w-.]+$": TEXT}}, '{"a-b": ""}', '{"a-b": 1}'),
        (
            defined("#/$defs/Page[Item]", **{"Page[Item]": TEXT}) | {"$id": "My Schema"},
            '{"v": ""}',
            '{"v": 1}',
        ),
        (defined("#/$defs/Result«User»", **{"Result«User»": TEXT}), '{"v": ""}', '{"v": 1}'),
        (
            defined("#/$defs/A/properties/x", A={"nullable": True, "properties": {"x": TEXT}}),
            '{"v": ""}',
            '{"v": null}',
        ),
        (obj(v={"type": "number", "default": float("inf")}), '{"v": 1}', '{"v": ""}'),
    ],
    ids=range(16),
)
def test_the_grammar_and_the_validator_agree(schema, good, bad):
    assert can_write(good, schema=schema)
    assert load(schema=schema).problem(bad)


@pytest.mark.parametrize(("keyword", "value"), [("required", True), ("maxLength", "10")])
def test_a_component_is_checked_like_any_schema(keyword, value):
    with pytest.raises(JobError, match=f"#/components/schemas/P/properties/v/{keyword} is not valid"):
        load(schema=api(P=obj(v={keyword: value})))


def test_an_integer_format_on_a_string_gets_a_warning():
    [warning] = load(schema=TEXT | {"format": "int64"}).warnings
    assert "only `type: integer`" in warning
