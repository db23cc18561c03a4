"""Stored priors are used only for the prompts that they were estimated on."""

import json
import os
import shutil

import duckdb
import pytest

import batchgen
from batchgen.job.file import load_job
from batchgen.pipeline import calibration
from batchgen.store.answers import AnswerStore
from batchgen.tools.upkeep import sweep
from tests.support.jobs import obj

TEXTS = ["the oak", "a heron", "moss", "tide tables"]


@pytest.fixture
def job(project):
    project.job(prompt="{{ params.ask }} {{ text }}", params={"ask": "Colour?", "day": "mon"}, calibrate=True)
    return project.job(schema=None, choices=["red", "green", "blue"], confidence=True).rows(
        TEXTS, note=["", *TEXTS[1:]]
    )


def answers(job):
    """The confidences tell any two sets of priors apart."""
    job.run(None)
    return job.table().select(["result", "_confidence"]).to_pylist()


def from_a_clean_state(job):
    shutil.rmtree(job.output.parent)
    return answers(job)


def described(text):
    return obj(result={"enum": ["red", "blue"], "description": text})


CHANGES = {
    "a parameter": ({}, {"params": {"ask": "What is the topic of this text?"}}),
    "all parameters": ({"prompt": "{{ params }} {{ text }}"}, {"params": {"ask": "Label"}}),
    "the printed schema": (
        {"prompt": "{{ schema }} {{ text }}", "choices": None, "schema": described("a")},
        {"schema": described("the lazy dog")},
    ),
    "on_overflow": ({"prompt": "{{ text * (1500 if id == 0 else 1) }}"}, {"on_overflow": "truncate"}),
    "skip_empty": ({"prompt": "{{ note }}"}, {"skip_empty": True}),
}


@pytest.mark.parametrize(("first", "second"), CHANGES.values(), ids=CHANGES)
def test_a_change_that_decides_priors_gives_what_a_clean_state_would(job, first, second):
    before = answers(job.job(**first))
    assert before != answers(job.job(**second)) == from_a_clean_state(job)


def test_a_questions_own_parameter(job):
    job.job(prompt="{{ text }}", choices=None)
    job.job(questions={"q": {"prompt": "{{ params.ask }}", "choices": ["red", "blue"]}}).run(None)
    job.job(params={"ask": "Why?"}).run(None)
    found = job.column("q")
    shutil.rmtree(job.output.parent)
    job.run(None)
    assert job.column("q") == found


def test_priors_belong_to_the_order_of_fields(job):
    job.job(prompt="{{ fields(text, town) }}").rows(TEXTS[:2], town=["a", "b"]).run(None, limit=2)
    assert answers(job.rows(TEXTS, town=["the same long name"] * 4)) == from_a_clean_state(job)


def test_what_decides_no_prior_keeps_them_on_a_table_that_has_grown(job):
    job.run(None)
    job.job(params={"ask": "Other"}).run(None)
    job.job(params={"ask": "Colour?", "day": "tue"}, on_overflow="truncate", skip_empty=True)
    assert job.rows([*TEXTS, "fox"]).run(None).generated == 1


def test_a_sql_function_finds_them_in_the_default_state_and_writes_nothing(job):
    job.job(input="{{ params.file }}", output="out/{{ params.day }}.parquet")
    batchgen.run(job.file, params={"file": "in.parquet"})
    before = {file: file.stat().st_mtime_ns for file in job.state.rglob("*")}
    with duckdb.connect() as con:
        batchgen.register(con, "f", job.file)
        same = "f(text).result = result AND f(text)._confidence = _confidence"
        assert con.sql(f"SELECT {same} FROM '{job.folder}/out/mon.parquet'").fetchall() == [(True,)] * 4
        with pytest.raises(batchgen.JobError, match="Run the job once"):
            batchgen.register(con, "f", job.file, params={"ask": "Why?"})
    assert {file: file.stat().st_mtime_ns for file in job.state.rglob("*")} == before


class TestPriorsOfTheRelease:
    """Their note's name has no parameters."""

    @pytest.fixture
    def released(self, job, monkeypatch):
        def run(**changes):
            with monkeypatch.context() as patch:
                name = calibration._name
                patch.setattr(
                    calibration, "_name", lambda job, prompter, full=False: name(job, prompter, full=False)
                )
                job.job(**changes).run(None)
            job.output.unlink()

        return run

    @pytest.mark.parametrize("copied", [False, True])
    def test_they_serve_the_parameters_that_they_were_estimated_for(self, job, released, copied):
        if not copied:
            released(calibrate=False)
        released(calibrate=True)
        [note] = job.state.glob("notes/priors*")
        if copied:
            os.utime(note)
        job.rows([*TEXTS, "fox"])
        assert batchgen.plan(job.file).pending_prompts == 1 and list(job.state.glob("notes/priors*")) == [
            note
        ]
        assert sweep(load_job(job.file), drop=True).unused == (0 if copied else 4)
        assert job.run(None).generated == 1
        assert job.rows(["fox"]).run(None).generated == 0  # with none of the rows that were the proof

    def test_and_no_others_even_if_the_release_used_them_so(self, job, released):
        released()
        released(params={"ask": "Why?"})
        assert AnswerStore(job.state).stats().answers == 8
        [note] = job.state.glob("notes/priors*")
        assert json.loads(note.read_text())["priors"]
        assert answers(job) == from_a_clean_state(job)
