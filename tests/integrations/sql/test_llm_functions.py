import json

import pytest

import batchgen
from tests.support.jobs import obj
from tests.support.scripted import last_user_turn


@pytest.fixture
def activity(con, model, tiny_model):
    model.reply = last_user_turn
    return batchgen.register_llm(con, model=tiny_model)


def column(con, query, params=None):
    return [row[0] for row in con.execute(query, params).fetchall()]


def test_labels_may_differ_by_row_and_are_shown_to_the_model(con, model, activity):
    rows = "VALUES ('bad', ['good', 'bad']), ('bad', ['badger', 'fox']), (NULL, ['a']), ('a', NULL)"

    assert column(con, f"SELECT llm_choice(p, l) FROM ({rows}) t(p, l)") == ["bad", "badger", None, None]
    assert activity.generated == 2
    assert [prompt for prompt in model.prompts if "badger, fox" in prompt]


def test_labels_may_be_numbers(con, activity):
    assert column(con, "SELECT llm_choice('12', [1, 12, 120])") == ["12"]


def test_llm_bool_filters(con, activity):
    rows = "(VALUES (1, 'yes'), (2, 'no'), (3, NULL), (4, 'yes')) t(id, text)"
    assert column(con, f"SELECT llm_bool(text) FROM {rows}") == [True, False, None, True]
    assert column(con, f"SELECT id FROM {rows} WHERE llm_bool(text)") == [1, 4]
    assert activity.generated == 2


def test_schemas_may_differ_by_row(con, activity):
    prompts = ['{"n": 3}', '["a", "b"]', '"words"']
    schemas = [obj(n={"type": "integer"}), {"type": "array", "items": {"type": "string"}}, {"type": "string"}]

    result = con.sql(
        "SELECT llm_json(p, s) FROM (SELECT unnest(?) AS p, unnest(?) AS s)",
        params=[prompts, list(map(json.dumps, schemas))],
    )

    assert result.types == ["JSON"]
    assert [text for (text,) in result.fetchall()] == prompts


@pytest.mark.parametrize("schema", ['{"type": "number", "maximum": 0.5}', {"type": "number", "maximum": 0.5}])
def test_a_schema_may_be_a_parameter(con, activity, schema):
    assert column(con, "SELECT llm_json('0.25', $schema)::DOUBLE", {"schema": schema}) == [0.25]


@pytest.mark.parametrize(
    ("branches", "answer"),
    [
        ([{"type": "integer", "maximum": 3}, {"type": "string", "maxLength": 2}], '"ab"'),
        ([{"const": "a"}, {"type": "integer"}], "7"),
        ([{"const": "a"}, {"const": None}], "null"),
        ([obj(a={"type": "integer"}), obj(title={"enum": ["x"]})], '{"title": "x"}'),
    ],
)
def test_a_struct_with_branches_is_the_same_schema_as_its_text(con, activity, branches, answer):
    struct = repr({"anyOf": branches}).replace("None", "NULL")
    assert column(con, f"SELECT llm_json(?, {struct})", [answer]) == [answer]
    assert column(con, "SELECT llm_json(?, ?)", [answer, json.dumps({"anyOf": branches})]) == [answer]
    assert activity.generated == 1


@pytest.mark.parametrize(
    ("function", "good", "bad", "reason"),
    [
        ("llm_choice", ["1"], [], "list of 1 to"),
        ("llm_choice", ["1"], ["a", None], "a label is NULL"),
        ("llm_choice", '["1"]', "a, b", "should be a list"),
        ("llm_json", '{"type": "integer"}', '{"type": ', "not valid JSON"),
        ("llm_json", '{"type": "integer"}', '{"type": "whole"}', "whole"),
        ("llm_json", '{"type": "integer"}', "schema.json", "should be JSON text"),
        ("llm_json", '{"type": "integer"}', "builtins:int", "should be JSON text"),
    ],
)
def test_a_wrong_form_fails_only_its_row_and_is_logged(con, activity, caplog, function, good, bad, reason):
    assert column(con, f"SELECT {function}('1', x) FROM unnest(?) t(x)", [[good, bad, good]]) == [
        "1",
        None,
        "1",
    ]
    assert f"{function} gave NULL for 1 of 3 rows" in caplog.text and reason in caplog.text


def test_an_answer_that_the_engine_closed_is_valid_and_logged(con, model, tiny_model, caplog):
    model.reply = lambda prompt: json.dumps({"story": "the heron waits " * 50})
    batchgen.register_llm(con, model=tiny_model, max_tokens=24)

    [text] = column(con, "SELECT llm_json('go', ?)", [json.dumps(obj(story={"type": "string"}))])

    assert json.loads(text)["story"].startswith("the heron")
    assert "llm_json cut short 1 of 1 rows" in caplog.text


def test_a_prompt_stays_text(con, model, activity):
    column(con, "SELECT llm_bool('{{ 6 * 7 }}')")
    assert [last_user_turn(prompt) for prompt in model.prompts] == ["{{ 6 * 7 }}"]


def test_functions_on_one_model_share_an_engine(con, model, activity, project):
    batchgen.register(con, "f", project.file)
    con.sql("SELECT f('{\"said\": \"a\"}'), llm_bool('yes')").fetchall()
    assert model.starts == 1


def test_a_state_outlives_the_registration(con, model, tiny_model, tmp_path):
    for expected in (1, 0):
        activity = batchgen.register_llm(con, model=tiny_model, state=tmp_path / "state")
        column(con, "SELECT llm_bool('yes')")
        assert activity.generated == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"max_token": 5}, "Did you mean `max_tokens`"), ({"temperature": -1}, "temperature")],
)
def test_wrong_keys_are_refused_at_once(con, tiny_model, keys, message):
    with pytest.raises(batchgen.JobError, match=message):
        batchgen.register_llm(con, model=tiny_model, **keys)
