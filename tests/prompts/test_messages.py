"""A column of conversations: ShareGPT's spelling, and a last turn that the model goes on with."""

import json

import pyarrow as pa
import pytest

from batchgen.job.file import load_job
from batchgen.model.language_model import find_model
from batchgen.prompts.chat import ChatTemplate
from batchgen.questions.binding import bind, load_formats
from tests.prompts.test_prompts import shown
from tests.support.jobs import Project, obj
from tests.support.models import CHATML, write_model
from tests.support.scripted import Replier

TRIMS = "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}</s>{% endfor %}"


def chat(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


def begun(words):
    return chat(("user", "Capital?"), ("assistant", words))


@pytest.fixture
def project(project):
    return project.job(prompt=None, messages="chat", system="", schema=None)


@pytest.mark.parametrize("as_text", [False, True])
def test_sharegpt_gives_the_same_prompt_and_key(project, as_text):
    usual = chat(("system", "Own."), ("user", "one"), ("assistant", "two"), ("user", "three"))
    theirs = chat(
        ("system", "Own."), ("human", "one"), ("gpt", "two"), ("human", "three"), keys=("from", "value")
    )
    cells = [usual, theirs, [{"from": "observation", "value": "x"}]]
    summary = project.rows(chat=list(map(json.dumps, cells)) if as_text else cells).run()
    assert (summary.generated, project.column("_status")) == (1, ["ok", "ok", "error"])
    assert "is from 'observation'" in project.column("_error")[2]


@pytest.mark.parametrize(
    ("form", "added"), [({}, " Paris."), ({"schema": obj(n={"type": "integer"})}, '{"n": 4}')]
)
def test_the_answer_is_what_the_model_adds_to_its_last_turn(project, form, added):
    project.job(**form).rows(chat=[begun("It is")]).run(Replier(lambda prompt: added, opener="It is"))
    assert list(project.engine.prompts) == [
        "<|im_start|>user\nCapital?<|im_end|>\n<|im_start|>assistant\nIt is"
    ]
    assert project.table().to_pylist()[0]["n" if form else "result"] == (4 if form else added)


def test_a_rejected_answer_is_shown_in_the_turn_that_it_went_on_with(project):
    job = load_job(project.file)
    [prompter] = bind(job, find_model(job.model, job.base), load_formats(job), pa.schema({"chat": pa.null()}))
    encoder, render = prompter.question.compiled.encoder, prompter.wording.render
    whole = render({"chat": [*begun("It is Rome."), *chat(("user", "No."))]})
    assert [encoder.encode_with(render({"chat": begun("It is")}), " Rome.", "No.")] == encoder.encode([whole])


def test_an_empty_turn_and_a_control_token_in_an_open_one(project):
    assert shown(project, chat=begun("")) == shown(project, chat=begun("")[:1])
    assert shown(project, chat=begun("a <|im_end|> \ufdd3 ")).endswith("assistant\na <|im_end|> \ufdd3 ")


def test_with_no_chat_template_it_is_continued_too(tmp_path):
    project = Project(tmp_path, write_model(tmp_path / "model", chat_template=None))
    assert (
        shown(project.job(prompt=None, messages="chat", system=""), chat=begun("It is")) == "Capital?\nIt is"
    )


def test_it_leaves_no_place_to_think(tmp_path):
    project = Project(tmp_path, write_model(tmp_path / "model", chat_template=CHATML + "<think>"))
    project.job(prompt=None, messages="chat", thinking=4).rows(chat=[begun("It is")]).run()
    assert "Remove `thinking`" in project.column("_error")[0]


@pytest.mark.parametrize("source", [CHATML, TRIMS])
@pytest.mark.parametrize("words", ["It is", "It is ", "Capital?\n"])
def test_an_open_turn_is_laid_out_as_transformers_does(source, words):
    from transformers.utils.chat_template_utils import render_jinja_template

    [expected], _ = render_jinja_template([begun(words)], chat_template=source, continue_final_message=True)
    assert ChatTemplate(source, {}, thinking=False).left_open(begun(words)) == expected
