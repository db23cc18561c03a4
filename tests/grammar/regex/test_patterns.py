"""A pattern means what it means in its own dialect, and none can crash or stall the reader."""

import itertools
import json
import random
import re
import warnings
from typing import Annotated

import pydantic
import pytest

from batchgen.errors import JobError
from batchgen.grammar import text_formats
from tests.grammar.driver import can_write, drive, follows, hostile, load, small_vocabulary, wants


def as_regex(pattern):
    return {"regex": pattern}, str


def as_schema(pattern):
    return {"schema": {"type": "string", "pattern": f"^(?:{pattern})$"}}, quoted


def as_type(pattern):
    return {"schema": Annotated[str, pydantic.Field(pattern=f"^(?:{pattern})$")]}, quoted


def quoted(text):
    return json.dumps(text, ensure_ascii=False)


EVERY_DIALECT = [
    ("[[:alpha:]]+", "abZ", "a]"),
    ("[[:digit:][:upper:]_]+", "A_1", "a"),
    ("[^[:space:][:punct:]]+", "é1", "a/"),
    ("[[:^digit:]]+", "é-", "1"),
    (r"\p{Greek}+\pN", "αβ1", "a1"),
    (r"\p{Script=Han}\P{Latin}", "三1", "三a"),
    (r"[\w\W]+", "é !", ""),
    (r"a\sb", "a\u00a0b", "a-b"),
    (r"\x{e9}\u{1F634}", "é😴", "e"),
    (r"(?i:ế)", "Ế", "e"),
    (r"a\b.", "a-", "ab"),
    (r"a\B.", "ab", "a-"),
]
CASES = [
    *((dialect, *case) for case in EVERY_DIALECT for dialect in (as_regex, as_schema, as_type)),
    (as_type, r"\w+", "José", "a b"),
    (as_type, r"\w+", "हिन्दी", "²"),
    (as_type, r"\d", "٣", "a"),
    (as_type, r"Zo\w\b", "Zoë", "Zo-"),
    (as_type, r"[\w&&[^\d_]]+", "Zoë", "a1"),
    (as_type, r"[\w--\d]+", "é_", "1"),
    (as_type, r"\<a\>.", "a-", "<a>-"),
    (as_type, "[^]]+", "a", "a]"),
    (as_schema, r"\w+", "Zoe", "Zoë"),
    (as_schema, r"\ud83d\ude34", "😴", "a"),
    (as_schema, "a[]|[^]", "\n", "a]"),
    (as_regex, r"\w+", "é²", "ि"),
    (as_regex, r"\[[^]]*\]", "[ab]", "[a]]"),
    (as_regex, "^(?i)abc$", "ABC", "abd"),
    (as_regex, r"(?!.*(.)\1)[a-z]{3}", "aba", "abb"),
    (as_regex, r"(?!no\b)[a-z ]+", "note", "no te"),
    (as_regex, r"(?!\d).", "a", "٣"),
    (as_regex, "[ab]+(?<!ab)", "ba", "ab"),
    (as_regex, "(a)?(?(1)b|c)", "ab", "ac"),
    (as_regex, "a{e}", "a{e}", "b"),
]


@pytest.mark.parametrize(
    ("dialect", "pattern", "good", "bad"), CASES, ids=lambda v: getattr(v, "__name__", v)
)
def test_classes_and_assertions(dialect, pattern, good, bad):
    form, written = dialect(pattern)
    assert can_write(written(good), **form)
    assert load(**form).problem(written(bad))


def test_a_pydantic_model_keeps_its_dialect_in_its_form():
    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(pattern=r"^\w+$", max_length=30)

    for form in ({"schema": Person}, load(schema=Person).form):
        assert can_write('{"name": "José"}', **form)


def test_not_rules_out_no_more_than_its_pattern_matches():
    schema = {"type": "string", "not": {"pattern": r"\bno\b"}}
    assert can_write('"note"', schema=schema) and not can_write('"no"', schema=schema)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("[:alpha:]+", "as in [[:alpha:]]"),
        ("[[:vowel:]]", "[:vowel:] is no class"),
        ("[a-z&&[^b]]", "does not intersect"),
        (r"\p{Klingon}", "names no Unicode category"),
    ],
)
@pytest.mark.parametrize("dialect", [as_regex, as_schema])
def test_a_class_that_would_be_misread_is_refused(dialect, pattern, message):
    with pytest.raises(JobError, match=re.escape(message)):
        load(**dialect(pattern)[0])


def test_an_answer_is_checked_apart_from_the_grammar_that_wrote_it():
    answers = load(regex="[a-c]+")
    answers.lark = "start: /[a-z]+/"
    answer = drive(answers.compile(small_vocabulary(), max_tokens=9), wants("abz")).answer
    assert (answer.status, answer.retryable) == ("error", True) and "does not match" in answer.error


def test_a_check_that_backtracks_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(text_formats, "MAX_CHECK_SECONDS", 0.02)
    assert load(regex="(a|aa)+b|a+c").problem("a" * 200 + "c") is None
    assert "longer than the limit" in load(regex=r"(a|aa)+\1b").problem("a" * 200 + "cb")
    assert load(regex="a" * 2_000).problem("a" * 2_000) is None


ATOMS = [
    *"abé1 .",
    *[
        r"\w",
        r"\W",
        r"\s",
        r"\S",
        r"\D",
        r"[ab]",
        r"[^a]",
        r"[]a]",
        r"[^]a]",
        r"[\w-]",
        r"[^\W_]",
        r"\.",
        r"\n",
    ],
]
ASSERTIONS = [*"^$", r"\b", r"\B", r"\A", r"\Z", r"\1"]
GROUPS = [
    "({})",
    "({})",
    "(?:{})",
    "(?i:{})",
    "(?s:{})",
    "(?={})",
    "(?!{})",
    "(?>{})",
    "(?<=a){}",
    "(?<!b){}",
]


def random_pattern(rng, depth=3):
    roll = rng.random()
    if depth == 0 or roll < 0.2:
        return rng.choice(ATOMS if rng.random() < 0.85 else ASSERTIONS)
    if roll < 0.6:
        return rng.choice(["", "", "|"]).join(random_pattern(rng, depth - 1) for _ in range(2))
    group = rng.choice(GROUPS).format(random_pattern(rng, depth - 1))
    return group + rng.choice(["", "", "*", "+", "?", "{2}", "{0,2}", "+?"])


TEXTS = ["".join(each) for n in range(4) for each in itertools.product("aBé1 \n", repeat=n)]


def test_a_regex_admits_what_python_does(seeds=range(120)):
    answered = 0
    for seed in seeds:
        source = random_pattern(rng := random.Random(seed))
        try:
            reference = re.compile(source)
        except re.error:
            continue
        matches = [text for text in TEXTS if reference.fullmatch(text)]
        try:
            answers = load(regex=source)
        except JobError:
            assert not matches, source
            continue
        # Before 3.14, `re` finds no `\B` in an empty text.
        texts = TEXTS[1:] if r"\B" in source else TEXTS
        assert [t for t in texts if (answers.problem(t) is None) != (t in matches)] == [], source
        assert all(follows(answers, text) for text in matches[:: 1 + len(matches) // 5]), source
        answer = drive(answers.compile(small_vocabulary(), max_tokens=40), hostile(rng)).answer
        if answer.text:
            answered += 1
            assert reference.fullmatch(answer.text), source
    assert answered > len(seeds) / 3


FRAGMENTS = [
    *"()[]{}|*+?^$.-\\a1,é:&~<",
    *[
        r"(?",
        r"(?<",
        r"(?P<n>",
        r"(?i)",
        r"(?x)",
        r"(?#",
        r"(?(1)",
        r"[^",
        r"[[:alpha:]]",
        r"[:",
        r":]",
        r"\p",
        r"\p{",
        r"\p{Lu}",
        r"\pL",
        r"\u{",
        r"\x{",
        r"\u",
        r"\ud83d",
        r"\ude34",
    ],
    *[
        r"\c",
        r"\k<",
        r"\k<n>",
        r"\b{",
        r"\w",
        r"\1",
        r"\N{",
        r"\U",
        r"{2}",
        r"{2,",
        r"{99999999999}",
        r"--",
        r"&&",
        r"\z",
    ],
    "\ud800",
]


def test_any_text_is_a_pattern_or_is_refused(seeds=range(400)):
    accepted = 0
    for seed in seeds:
        rng = random.Random(seed)
        source = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 7)))
        schema = {"type": "string", "pattern": source}
        for form in ({"regex": source}, {"schema": schema, "dialect": rng.choice(["javascript", "rust"])}):
            try:
                with warnings.catch_warnings(action="error"):
                    accepted += bool(load(**form).shortest)
            except JobError as error:
                assert str(error).startswith(next(iter(form))), source
    assert len(seeds) / 10 < accepted < len(seeds) * 1.5
