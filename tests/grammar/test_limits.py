"""Past a stated limit there is a refusal, and below it no crash."""

import pytest

from batchgen.errors import JobError
from batchgen.grammar import load_format
from tests.grammar.driver import follows, load, obj

STRING = {"type": "string"}


def nested(depth, wrap):
    schema = STRING
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def chain(length, wrap):
    links = {f"d{index}": wrap({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": STRING}}


def optional(count):
    return {"properties": {f"p{index}": STRING for index in range(count)}}


def doubling(count):
    return "start: T0\n" + "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(count)) + f'T{count}: "a"'


TOO_LARGE = {
    "depth": lambda: {"schema": nested(5_000, lambda inner: obj(a=inner))},
    "depth in text": lambda: {"schema": '{"not": ' * 100_000 + "{}" + "}" * 100_000},
    "depth of every answer": lambda: {"schema": chain(150, lambda inner: obj(a=inner))},
    "values": lambda: {"schema": {"enum": list(range(300_000))}},
    "chain of references": lambda: {"schema": chain(500, lambda inner: inner)},
    "doubling objects": lambda: {"schema": chain(40, lambda inner: obj(a=inner, b=inner))},
    "doubling columns": lambda: {"schema": chain(40, lambda inner: {"properties": {"a": inner, "b": inner}})},
    "doubling allOf": lambda: {"schema": chain(40, lambda inner: {"allOf": [inner, inner]})},
    "doubling oneOf": lambda: {"schema": chain(40, lambda inner: {"oneOf": [inner, inner]})},
    "places": lambda: {"schema": optional(11_000)},
    "rules": lambda: {"schema": optional(600) | {"maxProperties": 300}},
    "minItems": lambda: {"schema": {"minItems": 10**9}},
    "minLength": lambda: {"schema": {"minLength": 10**9}},
    "minProperties": lambda: {"schema": {"minProperties": 10**9}},
    "pattern": lambda: {"schema": {"pattern": "a" * 30_000}},
    "classes": lambda: {"regex": r"\w" * 5_000},
    "choices": lambda: {"choices": ["a" * (3 << 20)]},
    "grammar rules": lambda: {"grammar": "start: " + '("a")' * 60_000},
    "doubling terminals": lambda: {"grammar": doubling(60)},
}


@pytest.mark.parametrize("form", TOO_LARGE.values(), ids=TOO_LARGE)
def test_the_refusal_states_the_limit(form):
    with pytest.raises(JobError, match=r"limit\s+of \d"):
        load(**form())


def test_a_large_file_is_refused(tmp_path):
    (tmp_path / "s.json").write_bytes(b" " * (3 << 20))
    with pytest.raises(JobError, match="larger than the limit of 2 MiB"):
        load_format(schema="s.json", base=tmp_path)


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    assert follows(load(schema=optional(5_000)), '{"p0": "", "p4999": ""}')
