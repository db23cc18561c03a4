"""Several questions and several samples for one row."""

import json

import pytest

from tests.support.jobs import obj

DOCUMENT = "the heron waits by the tide tables " * 30
QUESTIONS = {
    "bird": {"prompt": "Which bird?", "choices": ["heron", "gull"]},
    "place": {"prompt": "Where, {{ who }}?", "schema": obj(at={"type": "string", "description": "A spot"})},
}


def reply(prompt):
    return "heron" if "Which bird?" in prompt else json.dumps({"at": "the tide"})


@pytest.fixture
def asked(project):
    project.job(schema=None, system=None, prompt="Passage: {{ text }}", questions=QUESTIONS)
    return project.rows([DOCUMENT, None], who=["reader", None])


def test_each_question_is_a_struct_with_its_own_status(asked):
    summary = asked.run(reply)
    first, second = asked.table().to_pylist()
    assert first["bird"] == {"result": "heron", "_status": "ok", "_error": None, "_filled": None}
    assert (first["place"]["at"], first["_status"], first["_error"]) == ("the tide", "ok", None)
    assert (second["bird"]["result"], second["bird"]["_status"], second["_status"]) == (
        None,
        "skipped",
        "skipped",
    )
    assert (summary.rows, summary.generated, summary.ok, summary.skipped) == (2, 2, 1, 1)


def test_the_rows_status_is_the_worst(asked):
    asked.job(questions=QUESTIONS | {"place": QUESTIONS["place"] | {"max_tokens": 12}})
    asked.run(lambda prompt: reply(prompt).replace("the tide", "far " * 50))
    row = asked.table().to_pylist()[0]
    assert (row["bird"]["_status"], row["_status"], row["_filled"]) == ("ok", "truncated", ["place.at"])
    assert row["_error"].startswith("place: ")


def test_the_document_is_computed_once_for_five_questions(asked):
    one = asked.job(questions={"q": QUESTIONS["bird"]}).run(reply)
    five = asked.job(
        questions={f"q{n}": {"prompt": f"{n} Which bird?", "choices": ["heron", str(n)]} for n in range(5)}
    )
    summary = five.run(reply)
    assert summary.shared_tokens > 4 * len(DOCUMENT.split())
    assert summary.computed_tokens < 2.5 * one.computed_tokens
    assert all(prompt.startswith(f"<|im_start|>user\nPassage: {DOCUMENT}") for prompt in asked.engine.prompts)


def test_editing_one_question_redoes_only_that_one(asked):
    asked.run(reply)
    edited = {
        "bird": QUESTIONS["bird"] | {"choices": ["heron", "gull", "tern"]},
        "renamed": QUESTIONS["place"],
    }
    summary = asked.job(questions=edited).run(reply)
    assert (summary.generated, summary.reused) == (1, 1)
    assert all("Which bird?" in prompt for prompt in asked.engine.prompts)


def test_samples_share_their_prompt_and_depend_only_on_seed_prompt_and_number(project):
    project.job(schema=None, regex="[a-z]{6}", temperature=1.0, samples=4).rows([DOCUMENT, "other"])
    summary = project.run(reply=None)
    answers = project.column("result")
    assert project.column("_sample") == [0, 1, 2, 3] * 2 and len(set(answers)) == 8
    assert summary.computed_tokens < summary.prompt_tokens / 4 + summary.output_tokens + 8

    project.job(samples=6, engine={"max_batch_tokens": 7}).rows(["other"])
    assert project.run(reply=None).generated == 2
    project.run(reply=None, fresh=True)
    assert project.column("result")[:4] == answers[4:]
    project.job(seed=1).run(reply=None)
    assert not set(project.column("result")) & set(answers)


def test_greedy_samples_are_computed_once_with_a_warning(project, caplog):
    assert project.job(samples=3).rows(["a"]).run().generated == 1
    assert project.column("said") == ["a"] * 3 and "temperature" in caplog.text
