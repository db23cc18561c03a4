"""Past a stated limit there is a refusal, and below it no crash."""

import signal
import threading

import pytest

from batchgen.errors import JobError
from batchgen.grammar import load_format
from batchgen.grammar.decoding import matchers
from batchgen.grammar.schema import pattern_reader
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


def since(year):
    return STRING | {"format": "date-time", "formatMinimum": f"{year}-01-01T00:00:00Z"}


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
    "ranges of times": lambda: {"schema": obj(**{f"p{year}": since(year) for year in range(1900, 2000)})},
    "classes": lambda: {"regex": r"\w" * 5_000},
    "choices": lambda: {"choices": ["a" * (3 << 20)]},
    "grammar rules": lambda: {"grammar": "start: " + '("a")' * 60_000},
    "doubling terminals": lambda: {"grammar": doubling(60)},
    "doubling rules": lambda: {"grammar": doubling(60).replace("T", "t")},
    "a long branch": lambda: {"regex": "b|a{1000000000}"},
    "a long branch of a pattern": lambda: {"schema": {"pattern": "b|(a{9999}){9999}"}},
    "a long branch of a grammar": lambda: {"grammar": 'start: "b" | "a"{1000000000}'},
    "doubling groups": lambda: {"regex": "()" + "".join(rf"(\{n}\{n})" for n in range(1, 60))},
    "repeats to check": lambda: {"regex": r"(((a?){999}){0,1}\b){999}"},
    "grammar classes": lambda: {"grammar": "start: /" + r"\w" * 500_000 + "/"},
    "terminals": lambda: {"grammar": "start: " + "|".join(f'"{n}"' for n in range(21_000))},
    "GBNF rules": lambda: {"grammar": "".join(f"r{n} ::= r{n + 1}\n" for n in range(5_000))},
}


@pytest.mark.parametrize("form", TOO_LARGE.values(), ids=TOO_LARGE)
def test_the_refusal_states_the_limit(form):
    with pytest.raises(JobError, match=r"limit\s+of \d"):
        load(**form())


def test_patterns_share_one_limit_on_their_work(monkeypatch):
    monkeypatch.setattr(pattern_reader, "MAX_SCHEMA_PATTERN_STEPS", 20_000)
    fields = {f"p{n}": STRING | {"pattern": f"^{n}[a-z]{{200}}$"} for n in range(20)}
    assert load(schema=obj(a=fields["p0"])).fields
    with pytest.raises(JobError, match=r"near #/properties/p\d+, .* together pass the limit"):
        load(schema=obj(**fields))


def test_ctrl_c_does_not_wait_for_a_large_grammar(monkeypatch):
    is_over = threading.Event()

    def compiling(lark):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        ended.append(is_over.wait(20))

    ended = []
    monkeypatch.setattr(matchers, "LLMatcher", type("Slow", (), {"grammar_from_lark": compiling}))
    with pytest.raises(KeyboardInterrupt):
        load(choices=[f"label {n}" for n in range(500)])
    assert not ended
    is_over.set()


def test_a_large_file_is_refused(tmp_path):
    (tmp_path / "s.json").write_bytes(b" " * (3 << 20))
    with pytest.raises(JobError, match="larger than the limit of 2 MiB"):
        load_format(schema="s.json", base=tmp_path)


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    assert follows(load(schema=optional(5_000)), '{"p0": "", "p4999": ""}')
