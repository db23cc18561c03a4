"""Jobs with `split`, answered by the scripted model."""

import json
import re

import duckdb
import pandas as pd
import pytest

import batchgen
from batchgen.errors import JobError
from batchgen.grammar import load_format
from batchgen.job.file import load_job
from batchgen.splitting.merging import merge_values
from batchgen.tools.forecast import make_plan
from batchgen.tools.preview import preview
from tests.support.chat_server import serving
from tests.support.jobs import obj
from tests.support.scripted import Replier, last_user_turn

PARAGRAPHS = ["Ann saw moss and rain all day.", "Then Bob met Ann, and sand.", "Cy signed for Ann at last."]
TEXT = "\n\n".join(PARAGRAPHS)
NAMES = {"type": "array", "items": {"type": "string", "x-quote": "text"}}
SCHEMA = obj(names=NAMES, last={"type": ["string", "null"], "x-quote": "text"})


def names(prompt):
    text = last_user_turn(prompt)
    return json.dumps({"names": re.findall("Ann|Bob|Cy", text), "last": "Ann" if "signed" in text else None})


@pytest.fixture
def job(project):
    """A piece has room for any one of the paragraphs."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{project.keys['model']}/tokenizer.json")
    tokens = max(len(tokenizer.encode(each, add_special_tokens=False)) for each in PARAGRAPHS) + 1
    split = {"column": "text", "tokens": tokens}
    return project.job(schema=SCHEMA, split=split, key="id", max_error_rate=1).rows([TEXT, None, "Bob"])


def places(spans):
    return [(span["path"], span["start"], span["end"]) for span in spans]


def test_answers_are_merged_and_quotes_are_placed_in_the_whole_cell(job):
    summary = job.run(names)
    assert (summary.rows, summary.generated, summary.ok, summary.skipped) == (3, 4, 2, 1)
    assert job.table().column_names == [
        "id",
        "text",
        "names",
        "last",
        "_status",
        "_error",
        "_filled",
        "_spans",
    ]
    assert job.column("text") == [TEXT, None, "Bob"]
    assert job.column("names") == [["Ann", "Bob", "Cy"], None, ["Bob"]]
    assert job.column("last") == ["Ann", None, None]
    bob, cy, ann = TEXT.index("Bob"), TEXT.index("Cy"), TEXT.rindex("Ann")
    long, skipped, short = job.column("_spans")
    expected = [
        ("/names/0", 0, 3),
        ("/names/1", bob, bob + 3),
        ("/names/2", cy, cy + 2),
        ("/last", ann, ann + 3),
    ]
    assert (places(long), skipped, places(short)) == (expected, None, [("/names/0", 0, 3)])


def test_only_a_changed_piece_is_asked_again(job):
    job.run(names)
    assert job.rows([TEXT.replace("Cy signed", "Cy")]).run(names).generated == 1
    assert job.column("last") == [None]


def test_without_merging_there_is_a_row_for_each_piece(job):
    job.job(split=job.keys["split"] | {"merge": False}, samples=2).rows([TEXT, "Bob"]).run(names)
    rows = job.table().to_pylist()
    assert [(row["id"], row["_piece"], row["_sample"]) for row in rows] == [
        (*piece, sample) for piece in [(0, 0), (0, 1), (0, 2), (1, 0)] for sample in (0, 1)
    ]
    assert [row["text"] for row in rows[::2]] == [*PARAGRAPHS, "Bob"]
    assert [row["_piece_start"] for row in rows[:6:2]] == list(map(TEXT.index, PARAGRAPHS))
    assert places(rows[4]["_spans"])[0] == ("/names/0", TEXT.index("Cy"), TEXT.index("Cy") + 2)


def test_questions_share_their_pieces(job):
    asked = {"who": {"prompt": "Who?", "schema": SCHEMA}, "wet": {"prompt": "Wet?", "choices": ["no", "yes"]}}
    job.job(schema=None, questions=asked, samples=2).rows([TEXT])
    job.run(lambda prompt: "yes" if "Wet?" in prompt else names(prompt.replace("Who?", "")))
    assert {last_user_turn(prompt).split("\n\n")[0] for prompt in job.engine.prompts} == set(PARAGRAPHS)
    assert [each["names"] for each in job.column("who")] == [["Ann", "Bob", "Cy"]] * 2
    assert job.column("_status") == ["ok"] * 2 and job.column("_spans")[1][-1]["path"] == "/who/last"


def test_pieces_fit_the_context_by_default(job):
    text = "\n\n".join(f"Line {number} of the moss and the rain." for number in range(400)) + " Cy signed Ann"
    job.job(split=None).rows([text]).run(names)
    assert "`split`" in job.column("_error")[0]
    assert job.job(split="text").run(names).generated > 1
    assert job.column("names") == [["Cy", "Ann"]] and job.column("_status") == ["ok"]


def test_a_failed_piece_fails_the_row(job):
    (job.folder / "piece_rules.py").write_text(
        "def dry(answer, row):\n    return 'sand' not in row['text']\n"
    )
    assert job.job(check="piece_rules:dry").run(names).errors == 1
    row, start = job.table().to_pylist()[0], TEXT.index("Then")
    assert (row["_status"], row["names"], row["_spans"]) == ("error", None, None)
    assert f"in piece 2 of 3, characters {start} to {start + len(PARAGRAPHS[1])}" in row["_error"]


def test_the_merged_row_is_checked_against_the_schema(job):
    job.job(schema=SCHEMA | {"properties": SCHEMA["properties"] | {"names": NAMES | {"maxItems": 2}}}).run(
        names
    )
    assert job.column("_status") == ["error", "skipped", "ok"]
    assert re.match("merged from 3 pieces, .*maxItems", job.column("_error")[0])


def test_a_field_takes_its_most_confident_value_that_the_model_wrote(tmp_path):
    form = load_format(
        schema=obj(n={"type": ["number", "null"]}, tags={"type": "array", "items": {}}), base=tmp_path
    )
    answers = [
        ('{"n": null, "tags": [1, {"a": 1, "b": 2}]}', [0.99, 0.5], []),
        ('{"n": 1, "tags": []}', [0.4, 0.9], []),
        ('{"n": 2.50, "tags": [{"b": 2, "a": 1}, true]}', [0.6, 0.7], []),
        ('{"n": 0, "tags": []}', [1.0, 0.8], ["n"]),
    ]
    entries = [dict(zip(("text", "confidence", "filled"), each, strict=True)) for each in answers]
    merged = merge_values(form, entries, "spans")
    assert merged["text"] == '{"n": 2.50, "tags": [1, {"a": 1, "b": 2}, true]}'
    assert (merged["confidence"], merged["filled"]) == ([0.6, 0.5], [])


def test_an_object_of_nulls_gives_way_to_one_that_says_something(job):
    def reply(prompt):
        found = ["Bob"] * ("Bob" in last_user_turn(prompt))
        return json.dumps({"party": {"name": (found or [None])[0], "others": found}})

    party = obj(name={"type": ["string", "null"]}, others={"type": "array", "items": {"type": "string"}})
    job.job(schema=obj(party=party)).rows(["Moss grows on the old wall.\n\nBob waits by the gate."]).run(
        reply
    )
    assert job.column("party") == [{"name": "Bob", "others": ["Bob"]}] and len(job.engine.prompts) == 2


def test_a_server_is_asked_pieces_of_estimated_size(job):
    with serving(names) as server:
        job.job(model=server.model(), split={"column": "text", "tokens": 10}).rows([TEXT]).run(None)
    assert {body["messages"][-1]["content"] for body in server.bodies} == set(PARAGRAPHS)
    assert (job.column("names"), job.column("last")) == ([["Ann", "Bob", "Cy"]], ["Ann"])


def test_plan_and_preview_show_the_pieces(job):
    plan = make_plan(load_job(job.file))
    assert (plan.rows, plan.distinct_prompts) == (3, 4)
    [row] = preview(load_job(job.file), 1, start_engine=Replier(names)).rows
    assert [last_user_turn(each.prompt) for each in row.prompts] == PARAGRAPHS
    assert row.answer["names"] == ["Ann", "Bob", "Cy"]


def test_generate_and_sql_take_the_most_confident_piece(job):
    keys = {key: job.keys[key] for key in ("model", "system", "prompt", "split")}
    keys |= {"choices": ["moss", "rain"], "confidence": True}
    frame = pd.DataFrame({"text": [TEXT, "Bob"]}, index=["long", "short"])
    each = batchgen.generate(frame, **keys | {"split": keys["split"] | {"merge": False}}).to_pandas()
    assert list(each.index) == ["long"] * 3 + ["short"]
    best = max((own for own in each.loc["long", "_confidence"]), key=lambda own: own["result"])
    assert batchgen.generate(frame, **keys)["_confidence"][0].as_py() == best
    with duckdb.connect() as connection:
        batchgen.register(connection, "f", keys)
        [(answer,)] = connection.execute("SELECT f(?)", [TEXT]).fetchall()
    assert answer["_confidence"] == pytest.approx(best)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "txt"}, "txt"),
        ({"split": "id"}, "no prompt uses `id`"),
        ({"split": "id", "prompt": "{{ id }}"}, "Name a column of text"),
        ({"split": {"column": "text", "tokens": 5, "overlap": 5}}, "less than `tokens`"),
        ({"labels": "in.parquet"}, "`labels` needs whole rows"),
        ({"split": "text", "model": {"name": "m", "server": "http://127.0.0.1:1/v1"}}, "needs `tokens`"),
        ({"calibrate": True}, "`calibrate` needs whole rows"),
    ],
)
def test_a_wrong_split_is_refused(job, keys, message):
    with pytest.raises(JobError, match=message):
        job.job(**keys).run(names)


def test_the_report_marks_a_quote_in_its_piece(job, cli):
    job.job(split=job.keys["split"] | {"merge": False}).rows([TEXT]).run(names)
    cli("report", job.file)
    [page] = job.folder.rglob("*.report.html")
    assert re.search("<mark[^>]*>Cy</mark>", page.read_text())
