from batchgen.job.file import load_job
from batchgen.tools.preview import preview
from tests.quality.support import files_in
from tests.support.jobs import echo
from tests.support.scripted import Replier


def test_it_shows_what_the_model_gets_and_says_and_stores_nothing(project):
    project.job(key="id").rows(["héron", None, "moss " * 3000, "b", "never read"])
    before, engine = files_in(project.folder), Replier(echo)
    result = preview(load_job(project.file), 4, start_engine=engine)
    assert {row.prompts[0].prompt for row in result.rows} == {None, *engine.prompts}
    assert all(prompt.startswith(result.shared) for prompt in engine.prompts) and "Answer." in result.shared
    found = [(row.key, row.answer["said"], row.answer["_status"]) for row in result.rows]
    assert found == [(0, "héron", "ok"), (1, None, "skipped"), (2, None, "error"), (3, "b", "ok")]
    assert files_in(project.folder) == before


def test_stored_answers_need_no_model(project):
    project.job(samples=2).rows(["a", "b", "c"]).run(limit=2)
    engine = Replier(lambda prompt: '{"said": "new"}')
    assert len(preview(load_job(project.file), 2, start_engine=engine).rows) == 2 and not engine.starts
    rows = preview(load_job(project.file), 3, start_engine=engine).rows
    assert [row.answer["said"] for row in rows] == ["a", "b", "new"]


def test_the_text_has_each_question_with_its_answer(project, cli):
    questions = {
        "mood": {"prompt": "Mood?", "choices": ["good"]},
        "size": {"prompt": "Size?", "choices": [3]},
    }
    project.job(schema=None, questions=questions).rows(["red \x1b[31m", None]).run()
    text = cli("preview", project.file).stdout
    assert text.count("Answer.") == 1
    assert "Row 1, mood: " in text and "  | red \\x1b[31m\n  | \n  | Size?<|im_end|>" in text
    assert 'mood.result  "good"\n  size.result  3' in text
    assert "Row 2, size: not asked, because every column" in text


def test_a_long_prompt_loses_its_middle_unless_asked(project, cli):
    project.job(prompt="{{ text }} end").rows(["the quick " * 400])
    short, full = (cli("preview", project.file, "--no-answers", *more).stdout for more in ([], ["--full"]))
    assert "more characters" in short and " end<|im_end|>" in short and "said" not in short
    assert "the quick " * 400 in full
