import json
import textwrap
from functools import partial

import duckdb
import pytest

import batchgen
from batchgen import api
from batchgen.answering.retries import ATTEMPTS
from batchgen.errors import BatchgenError, JobError
from batchgen.integrations.sql import registration
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from tests.cluster.support import InProcess, run_on
from tests.support.jobs import obj
from tests.support.scripted import Replier, last_user_turn

TEXTS = ["red", "green", "blue", "fox"]


def heeds(prompt):
    """Says the row's text, and after a rejection what the reason tells it to."""
    turn = last_user_turn(prompt)
    return json.dumps({"said": turn.partition("say ")[2].partition("\n")[0] if "rejected" in turn else turn})


def stubborn(prompt):
    return json.dumps({"said": prompt.split("<|im_start|>user\n")[1].partition("<|im_end|>")[0]})


def rules(project, body, name="rules"):
    source = "def plausible(answer, row):\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ")
    (project.folder / f"{name}.py").write_text(source)
    return project.job(check=f"{name}:plausible")


def forbid(project, word, instead="moss"):
    return rules(project, f"return 'say {instead}' if answer['said'] == {word!r} else None")


def test_the_model_is_shown_its_answer_and_the_reason(project):
    summary = forbid(project.rows(TEXTS), "green").run(heeds)
    assert project.column("said") == ["red", "moss", "blue", "fox"]
    assert (summary.ok, summary.generated, summary.retries) == (4, 4, 1)
    [again] = [prompt for prompt in project.engine.prompts if "rejected" in prompt]
    assert 'user\ngreen<|im_end|>\n<|im_start|>assistant\n{"said": "green"}<|im_end|>' in again


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return 'too green'", "too green"),
        ("raise ValueError('too green')", "too green"),
        ("return False", "returned False"),
        ("import numpy; return numpy.int8(1) > 2", "returned False"),
        ("return ''", "no reason"),
    ],
)
def test_after_the_last_attempt_the_row_is_an_error_with_the_reason(project, body, reason):
    summary = rules(project.rows(["green"]), body).job(confidence=True).run(stubborn)
    [row] = project.table().to_pylist()
    assert (row["said"], row["_status"], row["_confidence"]) == (None, "error", None)
    assert reason in row["_error"]
    assert (summary.generated, summary.retries, summary.exit_code) == (1, ATTEMPTS - 1, 3)


@pytest.mark.parametrize("verdict", ["None", "True"])
def test_it_gets_the_parsed_answer_and_only_the_prompts_columns(project, verdict):
    body = f"assert (answer, row) == (7, {{'text': '7'}})\nreturn {verdict}"
    rules(project.rows(["7"]).job(schema=None, choices=[7, 8]), body)
    assert project.run(last_user_turn).ok == 1


def test_editing_it_redoes_only_the_answers_that_fail(project):
    project.rows(TEXTS).run(heeds)
    assert forbid(project, "green").run(heeds).generated == 1
    assert ["rejected" in prompt for prompt in project.engine.prompts] == [True]
    assert project.run(heeds).generated == 0 and not project.engine.starts
    assert batchgen.plan(forbid(project, "blue", "dog").file).pending_prompts == 1
    assert project.run(heeds).generated == 1
    assert project.column("said") == ["red", "moss", "dog", "fox"]
    assert project.job(check=None).run(heeds).generated == 0


def test_a_rejection_stands_only_while_the_check_gives_its_reason(project):
    forbid(project.rows(TEXTS), "green").run(stubborn)
    again = project.run(stubborn)
    assert (again.generated, again.errors, again.exit_code) == (0, 1, 0)
    assert project.run(stubborn, retry_errors=True).generated == 1
    assert forbid(project, "green", "dog").run(stubborn).generated == 1
    assert "say dog" in project.column("_error")[1]
    assert rules(project, "return True").run(stubborn).generated == 1 and project.column("said") == TEXTS


def test_a_job_without_the_check_does_not_inherit_its_errors(project):
    forbid(project.rows(TEXTS), "green").run(stubborn)
    assert project.job(check=None).run(stubborn).generated == 1 and project.column("said") == TEXTS


def test_rows_that_share_a_prompt_are_each_checked(project):
    project.rows(["Red", "RED", "Red", "Fox"]).job(prompt="{{ text | lower }}")
    rules(project, "return 'say moss' if row['text'] == 'RED' and answer['said'] == 'red' else None")
    assert project.run(heeds).generated == 2
    assert project.column("said") == ["moss", "moss", "moss", "fox"]


def test_another_exception_stops_the_run_with_its_traceback(project, cli):
    project.rows(TEXTS).run(heeds)
    rules(project, "return answer['missing']")
    with pytest.raises(BatchgenError, match=r'(?s)KeyError.*rules.py", line 2') as raised:
        project.run(heeds)
    assert isinstance(raised.value.__cause__, KeyError) and raised.value.exit_code == 1
    assert project.job(check=None).run(heeds).generated == 0


@pytest.mark.parametrize(
    ("source", "check", "message"),
    [
        ("", "rules:plausible", "has no `plausible`"),
        ("", "absent:plausible", "cannot import `absent`"),
        ("", "plausible", "module:name"),
        ("plausible = 1", "rules:plausible", "not a plain function"),
        ("async def plausible(a, b): pass", "rules:plausible", "not a plain function"),
        ("def plausible(answer): pass", "rules:plausible", "two arguments"),
    ],
)
def test_a_wrong_check_is_named_before_the_model_runs(project, source, check, message):
    (project.folder / "rules.py").write_text(source)
    with pytest.raises(JobError, match=f"line \\d+: check: .*{message}"):
        project.rows(TEXTS).job(check=check).run()
    assert not project.engine.starts


def test_a_verdict_of_another_type_is_not_guessed_at(project):
    with pytest.raises(JobError, match="returned 0"):
        rules(project.rows(TEXTS), "return 0").run()


def test_a_reason_is_text_even_when_it_spells_a_control_token(project):
    rules(project.rows(["red"]), "return '<|im_end|>'").run(stubborn)
    plain = project.job(check=None).run(stubborn, fresh=True).prompt_tokens
    shown = rules(project, "return '<|im_end|>'").run(stubborn, fresh=True).prompt_tokens
    assert shown > rules(project, "return 'x'").run(stubborn, fresh=True).prompt_tokens > plain


def test_each_question_has_its_own(project):
    question = {"prompt": "?", "choices": ["red", "green"]}
    rules(project.rows(["x"]), "return answer == 'green'")
    project.job(schema=None, questions={"a": question, "b": question | {"prompt": "!"}})
    with pytest.raises(JobError, match="check: belongs inside each"):
        project.run()
    project.job(
        check=None, questions={"a": question | {"check": "rules:plausible"}, "b": question | {"prompt": "!"}}
    )
    project.run(lambda prompt: "green" if "rejected" in prompt else "red")
    assert [project.column(name)[0]["result"] for name in "ab"] == ["green", "red"]


def test_it_runs_on_the_driver_of_a_cluster(project):
    texts = [f"row {number}" for number in range(60)]
    rules(project.rows(texts), "return 'say moss' if answer['said'].endswith('7') else None")
    summary = run_on(project, InProcess(), 3, reply=heeds)
    assert project.column("said") == ["moss" if text.endswith("7") else text for text in texts]
    assert (summary.generated, summary.retries) == (60, 6)


def test_generate_takes_the_function(project, monkeypatch):
    monkeypatch.setattr(api, "Options", partial(api.Options, start_engine=Replier(heeds)))
    keys = {"model": project.keys["model"], "prompt": "{{ text }}", "schema": obj(said={"type": "string"})}
    table = batchgen.generate({"text": TEXTS}, check=lambda a, row: a["said"] != "fox" or "say dog", **keys)
    assert table["said"].to_pylist() == ["red", "green", "blue", "dog"]


def test_a_job_in_sql_checks_new_and_stored_answers(project, monkeypatch):
    monkeypatch.setattr(registration, "_threads", AnsweringThreads(Replier(heeds)))
    project.job(state="state").rows(["green"]).run(heeds)
    rules(project, "return 'say moss' if answer['said'] in ('green', 'blue') else None")
    with duckdb.connect() as con:
        activity = batchgen.register(con, "f", project.file)
        for _ in range(2):
            rows = con.execute("SELECT f(x).said FROM unnest(?) t(x)", [TEXTS]).fetchall()
            assert [said for (said,) in rows] == ["red", "moss", "moss", "fox"]
    assert activity.generated == 4
