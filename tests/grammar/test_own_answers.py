"""A row is `ok` only with the values that the model was writing. Otherwise it has the nearest, marked."""

import json
import random
from decimal import ROUND_HALF_UP, Decimal

import pytest

from batchgen.grammar.answer import ADJUSTED
from benchmarks.models import GPT2, SMOL
from tests.grammar.driver import drive, hub_vocabulary, load, means, obj, prefers, small_vocabulary, wants

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
PERCENT = INTEGER | {"minimum": 0, "maximum": 100}
FLAG = {"type": "boolean"}


def items(schema, **bounds):
    return {"type": "array", "items": schema, **bounds}


def pattern(source):
    return STRING | {"pattern": f"^{source}$"}


# From a value's schema: the answer's schema, its text, the way to the value, and the field that holds it.
PLACES = {
    "root": (lambda s: s, "%s", lambda v: v, "result"),
    "first": (lambda s: obj(a=s, z=FLAG), '{"a": %s, "z": true}', lambda v: v["z"] and v["a"], "a"),
    "last": (lambda s: obj(z=FLAG, a=s), '{"z": true, "a": %s}', lambda v: v["a"], "a"),
    "nullable": (lambda s: obj(a={"anyOf": [s, {"type": "null"}]}), '{"a": %s}', lambda v: v["a"], "a"),
    "list": (
        lambda s: obj(a=items(s), z=FLAG),
        '{"a": [%s], "z": true}',
        lambda v: v["z"] and v["a"][0],
        "a",
    ),
    "nested": (lambda s: obj(o=items(obj(a=s))), '{"o": [{"a": %s}]}', lambda v: v["o"][0]["a"], "o"),
    "union": (
        lambda s: obj(u={"anyOf": [obj(k={"const": "y"}, a=FLAG), obj(k={"const": "x"}, a=s)]}),
        '{"u": {"k": "x", "a": %s}}',
        lambda v: v["u"]["a"],
        "u",
    ),
}


@pytest.fixture(
    params=[None, *(pytest.param(name, marks=pytest.mark.slow) for name in (SMOL, GPT2))],
    ids=["small", "smol", "gpt2"],
)
def vocabulary(request):
    """SmolLM2 has a token for each digit, and GPT-2 for whole numbers."""
    return hub_vocabulary(request.param) if request.param else small_vocabulary()


def check(vocabulary, schema, written, row, expected, *, adjusted, places=PLACES):
    for place in places:
        wrap, frame, find, field = PLACES[place]
        constraint = load(schema=wrap(schema)).compile(vocabulary, max_tokens=200)
        answer = drive(constraint, means(frame % written), row=row).answer
        assert find(json.loads(answer.text)) == expected, (place, answer)
        assert (answer.status, answer.filled) == (("truncated", (field,)) if adjusted else ("ok", ())), place
        assert answer.error.startswith(ADJUSTED) if adjusted else answer.error is None


@pytest.mark.parametrize(
    ("schema", "written", "nearest"),
    [
        (INTEGER, "97.7", 98),
        (INTEGER, "2.5", 3),
        (INTEGER, "-0.2", 0),
        (INTEGER, "1.25e1", 13),
        (INTEGER, "9" * 25, 2**63 - 1),
        (INTEGER | {"format": "int8"}, "300", 127),
        (INTEGER | {"minimum": 0}, "-5", 0),
        (INTEGER | {"maximum": -1}, "7", -1),
        (PERCENT, "150", 100),
        (PERCENT, "1000", 100),
        (PERCENT, "99.6", 100),
        (INTEGER | {"minimum": 1900, "maximum": 1999}, "2024", 1999),
        (INTEGER | {"minimum": 1900, "maximum": 2100}, "19", 1900),
        (INTEGER | {"multipleOf": 5}, "37", 35),
        (PERCENT | {"multipleOf": 25}, "70", 75),
        (NUMBER | {"multipleOf": 0.01}, "19.999", 20),
        (NUMBER | {"minimum": 0, "maximum": 1}, "85", 1),
        (NUMBER | {"minimum": 0, "maximum": 1}, "1.5", 1),
        (NUMBER | {"exclusiveMinimum": 0}, "0", 1e-15),
        (NUMBER, "0.1234567890123456789", 0.1234567890123457),
        (NUMBER, "1e999", 9.999999999999999e99),
        (NUMBER, "1/2", 0.5),
        ({"anyOf": [INTEGER | {"maximum": 10}, INTEGER | {"minimum": 100}]}, "80", 100),
        ({"anyOf": [INTEGER | {"minimum": 100}, {"const": -1}]}, "3", -1),
    ],
)
def test_a_number_that_does_not_fit_becomes_the_nearest(vocabulary, schema, written, nearest):
    check(vocabulary, schema, written, "", nearest, adjusted=True)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (INTEGER, "-12", -12),
        (INTEGER, "12.0", 12),
        (INTEGER, "1e3", 1000),
        (INTEGER, "007", 7),
        (INTEGER, "1,234,567", 1234567),
        (INTEGER, "100,000", 100_000),
        (INTEGER, "12 500", 12_500),
        (PERCENT, "100", 100),
        (PERCENT, "45%", 45),
        (PERCENT, "45\n", 45),
        (NUMBER, "1,234.50", 1234.5),
        (NUMBER, ".5", 0.5),
        (NUMBER, "25e-3", 0.025),
        (NUMBER, "602e21", 6.02e23),
        (NUMBER, "0.00000000000000000001", 1e-20),
    ],
)
def test_a_number_that_fits_is_kept_however_it_is_spelled(vocabulary, schema, written, value):
    check(vocabulary, schema, written, f"It was {written} in all.", value, adjusted=False)


def test_a_comma_in_a_number(vocabulary):
    fields = ("root", "first", "last")
    check(vocabulary, INTEGER, "1,234", "", 1234, adjusted=False, places=fields)
    check(vocabulary, NUMBER, "1.234,5", "1.234,5 kg", 1234.5, adjusted=False, places=fields)
    check(vocabulary, NUMBER, "2,5", "", 2.5, adjusted=True, places=fields)
    for row, value in [("1,2,3", [1, 2, 3]), ("100,200,300", [100, 200, 300])]:
        constraint = load(schema=items(INTEGER)).compile(vocabulary, max_tokens=40)
        masks = []

        def model(words, written, allowed, write=wants(str(value)), masks=masks):  # noqa: B008
            masks += [allowed[words.encode(b"2")[0]]] * written.endswith(b",")
            return write(words, written, allowed)

        assert json.loads(drive(constraint, model, row=row).answer.text) == value and not any(masks)


TEXTS = [
    'a 6" nail and a hammer',
    'a 6", 8" or 10" nail',
    'He said "hello" and left',
    'the keeper said "hello"',
    '"Stop," she said',
    'pick "saw", or "awl", or "file".',
    '<a href="x">é</a>',
    'a {"b": "c"} d',
    r"C:\temp\new\report.txt",
    "C:\\Users\\bob\\",
    r"\\nas\team\budget",
    r'run "C:\tools\bin" now',
    r"\d+\n and \u00e9",
    "one\ntwo\tthree",
    "José, Zoë, 三只山羊 😴 \x7f",
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_is_copied_with_or_without_escapes(vocabulary, text):
    for written in (f'"{text}"', json.dumps(text), json.dumps(text, ensure_ascii=False)):
        check(vocabulary, STRING, written, f"Copy this: {text}", text, adjusted=False)


@pytest.mark.parametrize(
    ("written", "row", "value"),
    [
        ('"say "hi"', 'Copy: say "hi"', 'say "hi"'),
        ('"Stop," she said"', 'Copy: "Stop," she said', '"Stop," she said'),
        ('"6"', 'a "6" or a 7', "6"),
        ("\"a 'draft' copy\"", 'It\'s a "draft" copy.', 'a "draft" copy'),
        ('"done \\😴"', "done 😴", "done 😴"),
        ('"Alien"', 'the film "Alien", and more', "Alien"),
        ('"x"', '{"a": "x", "z": true, "b": "y"}', "x"),
        (r'"C:\\temp\nnext"', r'{"log": "C:\\temp\nnext"}', "C:\\temp\nnext"),
        (r'"one\ntwo"', r"print('\n')", "one\ntwo"),
        (r'"C:\Users\new"', "", r"C:\Users\new"),
        (r'"it\'s"', "", "it's"),
        ('"He said "hello" and left"', "", 'He said "hello" and left'),
        ('"ends with a space "', "", "ends with a space "),
        ('""', 'a "b"', ""),
    ],
)
def test_the_row_tells_text_from_syntax(vocabulary, written, row, value):
    check(vocabulary, STRING, written, row, value, adjusted=False)


SAW_OR_AWL = {"enum": ["saw", "awl"]}


@pytest.mark.parametrize(
    ("schema", "written", "nearest"),
    [
        (STRING | {"maxLength": 20}, '"the harbour office, by the crane"', "the harbour office, "),
        (STRING | {"maxLength": 6}, '"a lighthouse"', "a ligh"),
        (STRING | {"maxLength": 3}, '"saw."', "saw"),
        (STRING | {"maxLength": 2}, '"😴😴😴"', "😴😴"),
        (STRING | {"maxLength": 5}, r'"C:\temp\new"', "C:\\te"),
        (STRING, r'"a\ud800"', "a\ufffd"),
        (items(STRING, maxItems=2), '["saw", "awl", "file"]', ["saw", "awl"]),
        (items(SAW_OR_AWL, maxItems=1), '["saw", "awl"]', ["saw"]),
        (items(INTEGER, maxItems=2), "[1, 12, 120]", [1, 12]),
        (items(INTEGER | {"minimum": 1, "maximum": 5}, maxItems=2), "[1, 2, 3]", [1, 2]),
        (items(FLAG, maxItems=1), "[true, false]", [True]),
        (items(obj(k=SAW_OR_AWL), maxItems=1), '[{"k": "saw"}, {"k": "awl"}]', [{"k": "saw"}]),
        (items(items(STRING), maxItems=1), '[["saw"], ["awl"]]', [["saw"]]),
        (items(STRING, uniqueItems=True), '["saw", "awl", "saw"]', ["saw", "awl"]),
        (STRING | {"format": "date"}, '"2025-06-31"', "2025-06-30"),
        (STRING | {"format": "date"}, '"2023-02-30"', "2023-02-28"),
        (STRING | {"format": "date"}, '"2024-13-01"', "2024-12-01"),
        (pattern(r"\d{4}"), '"12345"', "1234"),
        (STRING | {"not": {"pattern": "-"}}, '"ab-cd"', "abcd"),
        (pattern(r"\d{5}"), '"123"', "12300"),
        (pattern(r"\d+"), '"97.7"', "97"),
        (pattern(r"\d{7}"), '"555-1234"', "5551234"),
        (pattern("[A-Za-z]+"), '"Zoë"', "Zoe"),
    ],
)
def test_a_string_or_list_that_does_not_fit_becomes_the_nearest(vocabulary, schema, written, nearest):
    row = "" if "\\u" in written else "See " + written.strip('"')
    check(vocabulary, schema, written, row, nearest, adjusted=True)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING | {"maxLength": 3}, "saw"),
        (STRING | {"maxLength": 3}, 'a"\n'),
        (STRING | {"minLength": 3}, "saw"),
        (items(STRING, minItems=2, maxItems=2), ["saw", "awl"]),
        (items(SAW_OR_AWL, maxItems=2), ["saw", "awl"]),
        (items(INTEGER, maxItems=2), [1, 12]),
        (STRING | {"format": "date"}, "2025-06-30"),
        (pattern(r"\d{4}"), "1234"),
    ],
)
def test_a_value_that_ends_at_its_bound_is_the_models_own(vocabulary, schema, value):
    check(vocabulary, schema, json.dumps(value), f"See {value} there", value, adjusted=False)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING | {"minLength": 3}, '"Al"', "Al "),
        (items(SAW_OR_AWL, minItems=2), '["awl"]', ["awl", "saw"]),
        (items(STRING, minItems=2), '["awl"]', ["awl", "saw"]),
        (items(INTEGER, minItems=2), "[12]", [12, 3]),
    ],
)
def test_a_model_that_stops_too_soon_is_asked_for_more(schema, written, value):
    def model(words, so_far, allowed):
        more = means(json.dumps(value)) if so_far.count(b",") else wants('"Al "')
        return wants(written, more)(words, so_far, allowed)

    run = drive(load(schema=schema).compile(small_vocabulary(), max_tokens=40), model)
    assert (run.answer.status, json.loads(run.answer.text)) == ("truncated", value)
    assert small_vocabulary().decode(run.tokens).decode().startswith(run.answer.text)


def test_json_is_copied_from_json(vocabulary):
    value = ["1.50", 2, "a", None, "b", {"c": "d", "e": ["f"]}, "g"]
    check(vocabulary, {"type": "array"}, json.dumps(value), json.dumps(value), value, adjusted=False)


def test_a_path_is_copied_under_a_pattern(vocabulary):
    path = r"C:\temp\new"
    check(vocabulary, pattern("[^<>]+"), f'"{path}"', path, path, adjusted=False)


@pytest.mark.parametrize(
    ("regex", "written", "text"),
    [
        (r"\d{4}", "1234", "1234"),
        (r"\d{4}", "12345", "1234"),
        (r"\d{4}", "12", "1200"),
        (r"\d+", "97.7", "97"),
        ("[A-Za-z ]+", "José García Lorca", "Jose Garcia Lorca"),
        (r"[A-Z]{2}\d{4}", "AB-1234", "AB1234"),
    ],
)
def test_an_answer_under_a_regex(vocabulary, regex, written, text):
    constraint = load(regex=regex).compile(vocabulary, max_tokens=40)
    answer = drive(constraint, means(written), row=f"It is {written}.").answer
    assert (answer.text, answer.status) == (text, "ok" if text == written else "truncated")


@pytest.mark.parametrize(
    ("form", "written"),
    [
        ({"schema": obj(stars=INTEGER | {"minimum": 1, "maximum": 5})}, '{"stars": 7.5}'),
        ({"schema": obj(tool=SAW_OR_AWL)}, '{"tool": "sawmill"}'),
        ({"schema": obj(tool=pattern("(saw|awl)"))}, '{"tool": "sawmill"}'),
        ({"regex": "[1-5]"}, "12"),
        ({"regex": r"\d+"}, "12 kilos"),
        ({"choices": [1, 2]}, "12"),
    ],
)
def test_a_choice_is_no_adjustment(form, written):
    constraint = load(**form).compile(small_vocabulary(), max_tokens=40)
    assert drive(constraint, wants(written, prefers('"', "}")), row=written).answer.status == "ok"


@pytest.mark.parametrize(("written", "read"), [('a 6" nail', r"a 6\" nail"), (r"done \\", "done \\😴")])
def test_the_model_reads_a_plainer_spelling_where_its_own_would_mislead_it(written, read):
    constraint = load(schema=STRING).compile(small_vocabulary(), max_tokens=40)
    pieces = iter(f'"{written}"')

    def model(words, so_far, allowed):
        return wants(next(pieces, ""))(words, b"", allowed)

    run = drive(constraint, model, row='a 6" nail, done 😴')
    assert small_vocabulary().decode(run.tokens).decode().startswith(f'"{read}"')
    assert json.loads(run.answer.text) in ('a 6" nail', "done 😴")


def test_the_reason_names_the_place_the_rule_and_what_the_model_wrote():
    schema = obj(heat=PERCENT, note=STRING, crew=items(obj(name=STRING | {"maxLength": 3}), maxItems=1))
    written = '{"heat": 150, "note": "fine", "crew": [{"name": "Anna"}, {"name": "Bo"}]}'
    answer = drive(load(schema=schema).compile(small_vocabulary(), max_tokens=90), means(written)).answer
    assert answer.filled == ("heat", "crew")
    assert answer.error == (
        f"{ADJUSTED}: for `heat` (integer, at least 0, at most 100) the model wrote 150; "
        'for `crew/0/name` (string of up to 3 characters) the model began "Anna; '
        "for `crew` (list of up to 1 items, each object) the model went on after 1"
    )


def test_an_answer_that_is_also_closed_at_the_budget_gives_that_reason_first():
    constraint = load(schema=obj(n=INTEGER, ok=FLAG, s=STRING)).compile(small_vocabulary(), max_tokens=40)
    answer = drive(constraint, means('{"n": 2.5, "ok": true, "s": "' + r"C:\x " * 50)).answer
    assert answer.filled == ("n", "s") and json.loads(answer.text)["s"].startswith("C:\\x C")
    assert answer.error.startswith("the answer was closed at the budget") and ADJUSTED in answer.error


@pytest.mark.parametrize(
    ("form", "written", "text", "status"),
    [
        ({"regex": "[0-9]{3}"}, "444", "444", "ok"),
        ({"schema": INTEGER | {"maximum": 444, "minimum": 0}}, "444", "444", "ok"),
        ({"schema": PERCENT}, "4.75", "5", "truncated"),
    ],
)
def test_a_budget_with_no_token_to_spare(form, written, text, status):
    answer = drive(load(**form).compile(small_vocabulary(), max_tokens=3), means(written)).answer
    assert (answer.text, answer.status) == (text, status) and (answer.error or ADJUSTED).startswith(ADJUSTED)


@pytest.mark.parametrize("schema", [PERCENT, items(SAW_OR_AWL, maxItems=2), pattern("[0-9]{2}")])
def test_few_tokens_stay_few(vocabulary, schema):
    """Up to 256, only their rows of the output head are multiplied."""
    value = {"integer": "42", "array": '["saw", "awl"]', "string": '"42"'}[schema["type"]]
    write = means(f'{{"a": {value}, "z": true}}')

    def model(words, written, allowed):
        assert allowed.sum() <= 256
        return write(words, written, allowed)

    constraint = load(schema=obj(a=schema, z=FLAG)).compile(vocabulary, max_tokens=40)
    assert drive(constraint, model, row="42").answer.status == "ok"


def random_number(rng):
    low, step = rng.randint(-200, 200), rng.choice([Decimal(1), Decimal(5), Decimal("0.25")])
    high = low + rng.choice([30, 500, 10**6])
    value = Decimal(rng.randint(low - 100, high + 100)) + rng.choice(
        [0, 0, Decimal(rng.randint(1, 99)) / 100]
    )
    first, last = -(-low * 4 // int(step * 4)), high * 4 // int(step * 4)
    nearest = step * max(first, min(last, (value / step).to_integral_value(ROUND_HALF_UP)))
    schema = (NUMBER if step < 1 else INTEGER) | {"minimum": low, "maximum": high, "multipleOf": float(step)}
    return schema, str(value), "", float(nearest), nearest != value


def random_string(rng):
    words = ["saw", "the keeper", '6"', '"hello"', r"C:\temp\new", r"\\nas\x", "é", "😴", "a,", "b\nc", "{}"]
    text = "so " + " ".join(rng.choices(words, k=rng.randint(1, 5))) + "."
    written = rng.choice([f'"{text}"', json.dumps(text), json.dumps(text, ensure_ascii=False)])
    most = rng.choice([len(text), len(text) + 3, rng.randint(1, len(text))])
    return STRING | {"maxLength": most}, written, f"Copy: {text}", text[:most], most < len(text)


def random_list(rng):
    schema, pool = rng.choice([(STRING, ["saw", "é"]), (INTEGER, [-3, 120]), (SAW_OR_AWL, ["saw", "awl"])])
    values, most = rng.choices(pool, k=rng.randint(0, 5)), rng.randint(1, 4)
    return items(schema, maxItems=most), json.dumps(values), "", values[:most], most < len(values)


@pytest.mark.parametrize("case", [random_number, random_string, random_list])
def test_any_value_is_kept_or_else_marked(case):
    marked = []
    for rng in map(random.Random, range(150)):
        *arguments, adjusted = case(rng)
        check(small_vocabulary(), *arguments, adjusted=adjusted, places=[rng.choice(list(PLACES))])
        marked.append(adjusted)
    assert 25 < sum(marked) < 125
