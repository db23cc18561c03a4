"""All tables and labels in these tests are model-written."""

import json
import subprocess
import sys
import zlib
from unittest import mock

import duckdb
import numpy as np
import pytest

import batchgen
from batchgen.cascade import teaching
from batchgen.cascade.promise import Promise
from batchgen.errors import JobError, Unfinished
from benchmarks.teachers import KINDS, RARE, TOPICS, messages
from tests.cluster.support import InProcess, run_on
from tests.support.chat_server import serving
from tests.support.embedder import WordEmbedder
from tests.support.jobs import ROOT, obj
from tests.support.scripted import last_user_turn


@pytest.mark.parametrize("kind", KINDS)
def test_the_output_agrees_with_the_model_as_promised(cascaded, kind):
    summary = cascaded.table(kind).run()
    assert cascaded.agreement() >= summary.cascade["at_least"] >= 0.9
    assert summary.generated == len(set(cascaded.teacher.asked)) == 1000 - summary.by_student
    assert summary.by_student > {"easy": 650, "hard": 100}.get(kind, 400) and summary.ok == 1000
    by_model = [cell for cell in cascaded.cells("text", "result", "_source") if cell[2] == "model"]
    assert len(by_model) == summary.generated and all(cascaded.truth[t] == said for t, said, _ in by_model)


def test_a_prompt_counts_for_as_many_rows_as_have_it(cascaded):
    easy = list(messages("easy", 1200))
    misleading = [(text, RARE) for text, _ in easy[:60]]
    summary = cascaded.rows(easy[60:], misleading * 10, [(None, None)] * 50).run()
    assert cascaded.agreement() >= 0.9 and summary.by_student > 300
    assert summary.skipped == 50 and cascaded.cells()[-1] == (None, None)


def test_rows_with_a_rare_label_go_to_the_model_and_each_label_is_reported(cascaded, cli):
    summary = cascaded.table("rare-label", 3000).run()
    rare = [said for text, said in cascaded.cells("text", "result") if cascaded.truth[text] == RARE]
    assert rare.count(RARE) > 0.8 * len(rare) and summary.by_student > 2000
    labels = summary.cascade["labels"]["result"]
    assert set(labels) == {*TOPICS, RARE}
    assert sum(each["rows"] for each in labels.values()) == summary.cascade["tested"]["rows"]
    cli("report", cascaded.project.file, "--html", page := cascaded.project.folder / "page.html")
    section = page.read_text().partition('id="cascade"')[2].partition("</section>")[0]
    assert all(label in section for label in labels)


def test_when_nothing_can_be_learnt_the_model_answers_everything_once(cascaded):
    summary = cascaded.rows((t, TOPICS[zlib.crc32(t.encode()) % 4]) for t, _ in messages("easy", 800)).run()
    assert (summary.by_student, len(cascaded.teacher.asked), cascaded.agreement()) == (0, 800, 1)
    assert "too few rows" in summary.cascade["reason"]


def test_a_small_table_is_left_to_the_model_without_importing_scikit_learn(cascaded):
    cascaded.table("easy", 50)
    code = (
        "import sys, batchgen; from benchmarks.teachers import Replay\n"
        "with Replay(lambda prompt: 'billing').answering(): summary = batchgen.run(sys.argv[1])\n"
        "print(summary.generated, summary.cascade['reason'], {'sklearn', 'scipy'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", code, cascaded.project.file], cwd=ROOT, text=True)
    assert said.startswith("50 50 new prompts are too few") and said.endswith("set()\n")
    assert set(cascaded.project.column("_source")) == {"model"}


def test_a_run_that_is_stopped_again_and_again_ends_with_the_same_output(cascaded):
    whole = cascaded.table("hard").run()
    expected, phases, stop_at = cascaded.cells(), set(), 0
    cascaded.job(state="other").teacher.asked.clear()

    def watch(summary):
        if len(cascaded.teacher.asked) > stop_at and summary.remaining:
            phases.add(summary.phase)
            raise Unfinished("stopped")

    for _ in range(30):
        try:
            summary = cascaded.run(watch=watch)
            break
        except Unfinished:
            stop_at = len(cascaded.teacher.asked) + 64
    assert cascaded.cells() == expected and summary.cascade == whole.cascade
    assert len(cascaded.teacher.asked) == whole.generated and {"teaching", "generating"} <= phases


def test_the_seed_decides_the_samples_and_fresh_starts_over(cascaded):
    first = cascaded.table("easy", 600).run()
    cells = cascaded.cells()
    assert cascaded.run(fresh=True).generated == first.generated and cascaded.cells() == cells
    cascaded.job(seed=1).run()
    assert cascaded.cells() != cells


def test_raising_the_agreement_or_removing_the_cascade_repeats_no_work(cascaded):
    first = cascaded.table("hard").job(cascade={"agreement": 0.8}).run()
    second = cascaded.job(cascade={"agreement": 0.95}).run()
    assert 0 < second.by_student < first.by_student and cascaded.agreement() >= 0.95
    cascaded.job(cascade=None).run()
    assert cascaded.agreement() == 1 and len(cascaded.teacher.asked) == 1000
    assert "_source" not in cascaded.project.table().column_names
    last = cascaded.job(cascade={"agreement": 0.8}).run()
    assert (last.generated, last.by_student, cascaded.agreement()) == (0, 0, 1)


def test_a_lower_risk_is_tested_again(cascaded):
    cascaded.table("easy").job(cascade={"agreement": 0.9, "risk": 0.3}).run()
    summary = cascaded.job(cascade={"agreement": 0.9, "risk": 0.001}).run()
    assert summary.generated > 50 and summary.by_student > 500


def test_earlier_rows_keep_their_answers_and_new_rows_are_tested_by_themselves(cascaded):
    old = list(messages("noisy", 1000))
    first = cascaded.rows(old).run()
    before = cascaded.cells()
    second = cascaded.rows(old, messages("easy", 800, seed=1), old[:200]).run()
    assert cascaded.cells()[:1000] == before and cascaded.agreement() >= 0.9
    assert 0 < second.generated < 400 and second.by_student > first.by_student + 400


def test_new_rows_that_have_drifted_do_not_get_the_old_students_answers(cascaded):
    old = list(messages("easy", 1500))
    cascaded.rows(old).run()
    before = cascaded.cells()
    drifted = [(text, TOPICS[TOPICS.index(topic) - 1]) for text, topic in messages("easy", 500, seed=1)]
    cascaded.rows(old, drifted).run()
    said = cascaded.project.column("result")[1500:]
    assert np.mean([one == topic for one, (_, topic) in zip(said, drifted, strict=True)]) >= 0.9
    assert cascaded.cells()[:1500] == before


def test_the_stored_student_serves_another_table_and_is_plain_data(cascaded):
    cascaded.table("easy", 3000).run()
    [path] = cascaded.project.state.glob("cascade/student-*")
    with np.load(path, allow_pickle=False) as archive:
        weights = archive["weights"]
    assert cascaded.rows(messages("easy", 500, seed=1)).run().by_student > 200
    with np.load(path, allow_pickle=False) as archive:
        assert np.array_equal(archive["weights"], weights)


def test_a_table_that_shrinks_to_the_students_mistakes_still_keeps_the_promise(cascaded):
    cascaded.table("noisy").run()
    cells = cascaded.cells("text", "result")
    wrong = [(text, cascaded.truth[text]) for text, said in cells if cascaded.truth[text] != said]
    assert len(wrong) > 10
    cascaded.rows(wrong, list(cascaded.truth.items())[:50]).run()
    assert cascaded.agreement() >= 0.9


def test_status_plan_and_gc_know_the_students_answers(cascaded, cli):
    file = cascaded.table("easy").project.file
    assert 100 < cli("plan", file, "--json").json["cascade"]["sample_prompts"] < 200
    assert "the samples take at least" in cli("plan", file).stdout
    with cascaded.teacher.answering():
        assert "With 95% certainty" in cli("run", file).output
        assert "billing" in cli("preview", file, "-n", 20).stdout
    before, status = cascaded.cells(), cli("status", file, "--json").json
    assert (status["answered_rows"], status["pending_prompts"]) == (1000, 0)
    assert cli("gc", file, "--yes", "--json").json["unused"] == 0
    recalled = cascaded.run()
    cascaded.project.output.unlink()
    again = cascaded.run()
    assert again.generated == 0 and cascaded.cells() == before
    assert (recalled.by_student, recalled.cascade) == (again.by_student, again.cascade)
    cascaded.table("hard", 10).run()
    cli("gc", file, "--yes")
    assert not list(cascaded.project.state.glob("cascade/test-*"))


def test_damaged_files_cost_only_their_work(cascaded, caplog):
    cascaded.table("easy").run()
    for path in cascaded.project.state.glob("cascade/*"):
        path.write_bytes(path.read_bytes()[:-300])
    cascaded.project.output.unlink()
    assert cascaded.run().by_student > 500 and cascaded.agreement() >= 0.9
    assert "will be redone" in caplog.text


def ticket(topic):
    number = TOPICS.index(topic)
    tags = [[], ["b", "a"], ["a"], ["c"]][number]
    return {"topic": topic, "urgent": number > 1, "stars": number or None, "tags": tags} | (
        {"team": "x"} if number else {}
    )


def test_several_fields_with_lists_null_and_confidence(cascaded):
    schema = obj(
        topic={"enum": list(TOPICS)},
        urgent={"type": "boolean"},
        stars={"type": ["integer", "null"], "minimum": 1, "maximum": 5},
        tags={"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True},
    )
    schema["properties"]["team"] = {"enum": ["x", "y"]}
    topics = dict(messages("easy", 800))
    cascaded.job(choices=None, schema=schema, confidence=True, prompt="Ticket: {{ text }}\nSort it.")
    cascaded.rows(topics.items()).teacher.reply = lambda p: json.dumps(ticket(topics[p.text[8:-9]]))
    assert cascaded.run().by_student > 400
    rows = [row for row in cascaded.project.table().to_pylist() if row["_source"] == "student"]
    right = [({"team": None} | ticket(topics[row["text"]])).items() <= row.items() for row in rows]
    assert right.count(False) <= 80
    assert all(0.3 < chance <= 1 for row in rows for chance in row["_confidence"].values())


def test_questions_share_one_budget_and_an_open_one_stays_with_the_model(cascaded):
    topics = dict(messages("easy", 1000))

    def reply(prompt):
        text, _, question = prompt.text.partition("\n\n")
        return "fine" if question == "note" else RARE if zlib.crc32(prompt.key) % 14 == 0 else topics[text]

    questions = {name: {"prompt": name, "choices": [*TOPICS, RARE]} for name in "ab"}
    cascaded.job(choices=None, questions=questions | {"note": {"prompt": "note"}}).rows(topics.items())
    cascaded.teacher.reply = reply
    summary, ours = cascaded.run(), cascaded.cells("a", "b", "note")
    cascaded.job(cascade=None).run()
    agreement = np.mean([a == b for a, b in zip(ours, cascaded.cells("a", "b", "note"), strict=True)])
    assert 0.9 <= agreement < 1 and summary.by_student > 200 and len(cascaded.teacher.asked) == 3000


def test_each_sample_is_a_row_of_its_own(cascaded):
    cascaded.table("easy", 400).job(samples=3, temperature=1)
    cascaded.teacher.reply = lambda p: RARE if zlib.crc32(p.key) % 7 == 0 else cascaded.truth[p.text]
    summary, ours = cascaded.run(), cascaded.project.column("result")
    cascaded.job(cascade=None).run()
    assert np.mean(np.equal(ours, cascaded.project.column("result"))) >= 0.9 and summary.by_student > 100


def test_the_models_failures_count_against_the_student_and_unfit_rows_stay_failed(cascaded):
    rows = [(text, None if n % 5 == 0 else topic) for n, (text, topic) in enumerate(messages("easy", 1000))]
    summary = cascaded.rows(rows, [("q z " * 3000, None)]).run()
    assert cascaded.agreement() >= 0.9 and summary.by_student > 0
    assert "the limit is" in cascaded.project.column("_error")[-1]


def test_retry_errors_asks_the_model_again_for_a_tested_row_that_failed(cascaded):
    rows = list(messages("easy", 1000))
    first = cascaded.rows((t, None if n % 20 == 0 else topic) for n, (t, topic) in enumerate(rows)).run()
    sources = cascaded.project.column("_source")
    second = cascaded.rows(rows).run(retry_errors=True)
    assert second.generated == first.errors > 0 and second.errors == 0
    assert cascaded.project.column("_source") == sources


def test_the_guarantee_is_shown_without_rounding_it_up(cascaded, cli):
    file = cascaded.table("noisy", 600).job(cascade={"agreement": 0.8967, "risk": 0.0504}).project.file
    with mock.patch.object(Promise, "cutoff", lambda self, positions, end: (end, self.budget)):
        cascaded.run()
    assert "at least 89.83% of all rows" in cli("run", file).output
    cli("report", file, "--html", page := cascaded.project.folder / "page.html")
    assert "at least 89.83% of all rows agree with the model, at a risk of 5.04%" in page.read_text()


def test_a_students_answer_passes_todays_check(cascaded):
    cascaded.table("easy").run()
    (cascaded.project.folder / "cascade_rules.py").write_text(
        "def allowed(answer, row):\n    return answer != 'billing' or not row['text'].endswith('7')\n"
    )
    cascaded.truth |= {text: RARE for text in cascaded.truth if text.endswith("7")}
    for options in ({}, {"fresh": True}):
        assert cascaded.job(check="cascade_rules:allowed").run(**options).by_student > 200
        assert ("7", "billing") not in {(text[-1], said) for text, said in cascaded.cells("text", "result")}


def test_labels_stand_and_teach_the_student_too(cascaded):
    cascaded.table("easy")
    lines = [*messages("easy", 600, seed=1), (next(iter(cascaded.truth)), RARE)]
    text = "".join(f"{text},{topic}\n" for text, topic in [("text", "gold_result"), *lines])
    (cascaded.project.folder / "labels.csv").write_text(text)
    with mock.patch.object(teaching, "train", wraps=teaching.train) as train:
        summary = cascaded.job(labels="labels.csv").run()
    assert cascaded.cells()[0] == (RARE, "label") and summary.by_label == 1
    assert set(dict(lines)) < {example.text for example in train.call_args.args[1]}


@pytest.mark.parametrize("pays", [True, False])
def test_embeddings_are_used_only_where_held_out_rows_show_that_they_pay(cascaded, monkeypatch, pays):
    embedder = WordEmbedder(monkeypatch, cascaded.project.folder / "embedder")
    cascaded.job(embedder=embedder.name).table("hard", 1500)
    if pays:  # it knows what the words do not say
        encode = embedder.encode
        topics = {text.rpartition("#")[2]: topic for text, topic in cascaded.truth.items()}
        embedder.encode = lambda texts, **_: encode([topics[text.rpartition("#")[2]] for text in texts])
    monkeypatch.setattr(teaching, "_EMBEDDER_LOAD", 0)
    monkeypatch.setattr("batchgen.pipeline.generation._parameters", lambda model: 2e9)
    summary = cascaded.run()
    assert summary.cascade["features"] == "n-grams" + " and embeddings" * pays and embedder.texts
    assert cascaded.agreement() >= 0.9 and (summary.by_student > 600 or not pays)


def test_a_cluster_teaches_with_workers_that_start_once(cascaded):
    backend = InProcess()
    cascaded.rows((text[-14:], topic) for text, topic in messages("easy", 450))
    summary = run_on(cascaded.project, backend, 2, reply=lambda prompt: last_user_turn(prompt) and "billing")
    assert summary.by_student > 200 and len(backend.processes) == 2
    assert set(cascaded.project.column("result")) == {"billing"}


def test_a_server_teaches(cascaded):
    cascaded.table("easy", 500).job(choices=None, schema=obj(result={"enum": list(TOPICS)}))
    with serving(lambda prompt: json.dumps({"result": cascaded.truth[last_user_turn(prompt)]})) as server:
        summary = cascaded.project.job(model=server.model()).run(None)
    assert len(server.bodies) == summary.generated == 500 - summary.by_student
    assert summary.by_student > 150 and cascaded.agreement() >= 0.9


def test_generate_takes_a_cascade_and_sql_refuses_one(cascaded):
    keys = {k: v for k, v in cascaded.table("easy", 600).project.keys.items() if k not in ("input", "output")}
    with cascaded.teacher.answering():
        table = batchgen.generate({"text": list(cascaded.truth)}, **keys)
    assert table["_source"].to_pylist().count("student") > 300
    with pytest.raises(JobError, match=r"cascade: .*whole table"):
        batchgen.register(duckdb.connect(), "topic", keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"choices": None}, r"`result` has no closed set.*batchgen tune"),
        ({"choices": None, "schema": obj(a={"type": "boolean"}, b={"type": "integer"})}, "`b` has no closed"),
        ({"choices": None, "schema": obj(a={"type": "array", "items": {"type": "string"}})}, "`a` has no"),
        ({"cascade": {"risk": 0.1}}, "needs `agreement`"),
        ({"cascade": {"agreement": 95}}, "less than or equal to 1"),
        ({"cascade": {"teacher": "labels"}}, "needs `labels`"),
        ({"cascade": {"teacher": "labels", "agreement": 0.9}}, "Keep one"),
    ],
)
def test_a_job_that_a_student_cannot_do_is_refused_before_any_work(cascaded, keys, message):
    with pytest.raises(JobError, match=message):
        cascaded.table("easy", 5).job(**keys).run()
    assert not cascaded.teacher.asked


@pytest.mark.parametrize("texts", [[], [None, None]])
def test_a_table_with_no_prompt_needs_no_student(cascaded, texts):
    summary = cascaded.rows((text, None) for text in texts).run()
    assert (summary.rows, summary.by_student, summary.cascade["at_least"]) == (len(texts), 0, 1)
