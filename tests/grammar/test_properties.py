"""What must hold for any schema, any model and any budget."""

import json
import random
import re
from collections import Counter
from datetime import datetime, time
from uuid import UUID

import jsonschema
import numpy as np
import pytest

from batchgen.errors import JobError
from batchgen.grammar.answer import ADJUSTED
from batchgen.grammar.decoding import matchers, states
from tests.grammar.driver import compiled, drive, hostile, load, obj, small_vocabulary
from tests.grammar.random_schemas import random_schema

ROWS_FOR_EACH_SCHEMA = 5
ROWS = ["", r"""9" 1", "0" " "" "d"} é"] 1,999 9 999 \ \\ \d \"9 😴 {"d": "\n"} 0-1 9.9"""]

# `jsonschema` needs further packages for these formats, and would pass anything without them.
FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6"])
for name, check in {
    "time": lambda text: text[2:3] == ":" and time.fromisoformat(text).tzinfo,
    "date-time": lambda text: datetime.fromisoformat(text).tzinfo,
    "uuid": UUID,
    "uri": re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]*").fullmatch,
    "hostname": re.compile(r"((?!-)[A-Za-z0-9-]{1,63}(?<!-)(\.(?!$)|$))+").fullmatch,
    "duration": re.compile(r"P(\d+[YMWD])*(T(\d+[HMS])+)?(?<!P)").fullmatch,
}.items():
    FORMATS.checks(name, ValueError)(
        lambda value, check=check: not isinstance(value, str) or bool(check(value))
    )


def accepted_schemas(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        schema = random_schema(rng)
        try:
            yield rng, schema, load(schema=schema)
        except JobError as error:
            assert "`" in str(error) and "#" in str(error), f"no keyword and path for {schema}"


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def test_no_invalid_row_in_2000_tries():
    statuses = Counter()
    for rng, schema, answers in accepted_schemas(range(500)):
        constraint = answers.compile(small_vocabulary(), max_tokens=5_000)
        validator = jsonschema.validators.validator_for(schema)(schema, format_checker=FORMATS)
        for _ in range(ROWS_FOR_EACH_SCHEMA):
            budget = constraint.min_tokens + rng.choice([0, rng.randint(1, 10), rng.randint(10, 150)])
            answer = drive(constraint, hostile(rng), budget, rng.choice(ROWS)).answer
            statuses[answer.status] += 1
            if answer.status == "error":
                assert answer.text is None and answer.error and answer.retryable
                continue
            validator.validate(json.loads(answer.text, parse_constant=refuse_constant))
            if answer.error and not answer.error.startswith(ADJUSTED):
                assert len(small_vocabulary().encode(answer.text.encode())) <= budget
            for field, column in zip(answers.fields, answers.to_columns([answer.text]), strict=True):
                column.validate(full=True)
                assert column.type == field.type
    assert statuses["ok"] + statuses["truncated"] >= 2_000
    assert min(statuses["ok"], statuses["truncated"]) > 500
    assert statuses["error"] < statuses.total() * 0.02


def traced(constraint, seed, budget=80):
    """Every mask that a hostile model is shown, and every token, chosen or forced."""
    model, masks = hostile(random.Random(seed)), []

    def watching(words, written, allowed):
        masks.append(np.packbits(allowed).tobytes())
        return model(words, written, allowed)

    run = drive(constraint, watching, constraint.min_tokens + budget, ROWS[seed % len(ROWS)])
    return masks, run.tokens, run.answer


def test_remembered_states_change_nothing():
    for _, schema, answers in accepted_schemas(range(1_000, 1_150)):
        remembering = answers.compile(small_vocabulary(), max_tokens=5_000)
        forgetful = load(schema=schema)
        forgetful.summarise = lambda prefix: None
        reference = forgetful.compile(small_vocabulary(), max_tokens=5_000)
        for seed in range(8):
            assert traced(remembering, seed) == traced(reference, seed), schema


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(states, "MAX_CACHE_BYTES", 30_000), (matchers, "MAX_LEXER_STATES", 400)]
)
def test_running_out_of_room_changes_nothing(monkeypatch, module, limit, value):
    schema = obj(code={"type": "string", "pattern": "^[ab]*a[ab]{9}c$"}, n={"type": "boolean"})
    roomy = compiled(200, schema=schema)
    expected = [traced(roomy, seed, 30) for seed in range(150)]
    monkeypatch.setattr(module, limit, value)
    cramped = compiled(200, schema=schema)
    forgotten = []
    forget = cramped.graph._forget
    monkeypatch.setattr(cramped.graph, "_forget", lambda: forgotten.append(forget()))
    assert [traced(cramped, seed, 30) for seed in range(150)] == expected
    assert forgotten


def test_a_row_that_repeats_another_asks_the_matcher_nothing(monkeypatch):
    constraint = compiled(200, schema=obj(name={"type": "string", "maxLength": 9}, kind={"enum": ["a", "b"]}))
    first = traced(constraint, 1)
    monkeypatch.setattr(constraint.vocabulary, "allowed", None)
    monkeypatch.setattr(constraint.vocabulary, "forced", None)
    assert traced(constraint, 1) == first


LONG = "[a-z]{300}"


@pytest.mark.parametrize(
    "form",
    [
        {"regex": LONG},
        {"grammar": f'start: "(" /{LONG}/ ")"'},
        {"schema": obj(a={"type": "string", "pattern": f"^{LONG}$"}, b={"type": "boolean"})},
    ],
    ids=lambda form: next(iter(form)),
)
def test_a_draft_on_a_fork_leaves_its_answer_alone(form):
    """These answers outgrow the states that rows share, and go on with a matcher of their own."""

    def choose(guide, rng):
        guide.accept(rng.choice(small_vocabulary().tokens_in(guide.allowed())))

    def answer(draft_length):
        guide, rng, drafting = compiled(400, **form).start(), random.Random(0), random.Random(1)
        while not guide.done:
            twin = guide.fork()
            for _ in range(draft_length):
                if not twin.done:
                    choose(twin, drafting)
            choose(guide, rng)
        return guide.answer()

    plain = answer(0)
    assert plain.status == "ok" and re.search(LONG, plain.text) and answer(3) == plain
