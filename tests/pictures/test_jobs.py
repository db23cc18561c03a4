"""`image()` in each place where a job can run."""

import base64
import io
import json
import re
import shutil

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import batchgen
from batchgen.engine.pictures import FIRST_PICTURE_TOKEN
from batchgen.errors import JobError
from batchgen.job.file import load_job
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.prompts import shelves
from batchgen.prompts.pictures import Picture
from batchgen.tools.preview import preview
from tests.cluster.support import InProcess, run_on
from tests.support.chat_server import error, serving
from tests.support.pictures import cut_short, noise, saved

PHOTOS = [saved(noise(seed)) for seed in range(4)]


@pytest.fixture
def answers(project):
    """For `PHOTOS`, from a plain run that leaves no state."""
    keys = {key: project.keys[key] for key in ("model", "prompt", "regex", "system")}
    found = batchgen.generate({"photo": PHOTOS}, **keys)["result"].to_pylist()
    assert len(set(found)) == len(PHOTOS)
    return found


def shown(project, **columns):
    found = preview(load_job(project.rows(**columns).file), answers=False)
    return [row.prompts[0] for row in found.rows]


def picture_of(part):
    start, data = part["image_url"]["url"].split(",")
    assert (part["type"], start) == ("image_url", "data:image/png;base64")
    return base64.b64decode(data)


def test_the_key_is_the_content_and_not_the_name(project, answers, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.png").write_bytes(PHOTOS[0])
    (project.folder / "b.png").write_bytes(PHOTOS[1])
    pq.write_table(pa.table({"photo": ["a.png", "b.png", "c.png", None]}), data / "in.parquet")
    assert project.job(input="../data/*.parquet").run(None).generated == 2
    assert project.column("result") == [*answers[:2], None, None]
    assert project.column("_status") == ["ok", "ok", "error", "skipped"]

    (data / "a.png").write_bytes(PHOTOS[2])
    (data / "c.png").write_bytes(PHOTOS[0])
    assert project.run(None).generated == 1
    assert project.column("result") == [answers[2], answers[1], answers[0], None]

    project.job(input="in.parquet", prompt="{{ image(image) }}What is it?")
    assert project.rows(image=[{"bytes": each, "path": "x"} for each in PHOTOS[:3]]).run(None).generated == 0
    assert project.column("result") == answers[:3]
    assert not [
        file for file in project.state.rglob("*") if "pictures" in file.relative_to(project.state).parts
    ]


def test_the_models_tiling_is_part_of_the_key(project, seeing_model, tmp_path):
    project.rows(photo=PHOTOS[:1]).run(None)
    copy = shutil.copytree(seeing_model, tmp_path / "copy")
    project.job(model=project.keys["model"] | {"name": str(copy)})
    assert batchgen.plan(project.file).pending_prompts == 0
    (copy / "preprocessor_config.json").write_text('{"size": {"longest_edge": 32}}')
    assert batchgen.plan(project.file).pending_prompts == 1


def test_generate_takes_pillows_pictures_and_paths(project, answers, monkeypatch):
    monkeypatch.chdir(project.folder)
    (file := project.folder / "a.png").write_bytes(PHOTOS[1])
    keys = {key: project.keys[key] for key in ("model", "prompt", "regex", "system")}
    frame = pd.DataFrame({"photo": [None, noise(0), noise(1).convert("CMYK")]})
    assert batchgen.generate(frame, **keys)["result"].to_pylist() == [None, *answers[:2]]
    assert batchgen.generate({"photo": [file]}, **keys)["result"].to_pylist() == answers[1:2]
    lists = {"photo": [[], [noise(0)], [file], [Image.open(io.BytesIO(cut_short()))]]}
    _, *found, broken = batchgen.generate(lists, max_error_rate=1, **keys).to_pylist()
    assert [row["result"] for row in found] == answers[:2] and "is damaged" in broken["_error"]


def test_in_sql_a_picture_is_held_only_during_its_call(project, answers, monkeypatch):
    made, start = [], shelves.MemoryShelf.__init__
    monkeypatch.setattr(shelves.MemoryShelf, "__init__", lambda shelf: made.append(shelf) or start(shelf))
    (project.folder / "a.png").write_bytes(PHOTOS[3])
    photos = pa.table({"photo": [*PHOTOS[:2], cut_short(), None]})
    with duckdb.connect() as con:
        batchgen.register(con, "look", project.file)
        found = con.from_arrow(photos).select("look(photo).result").fetchall()
        assert [each for (each,) in found] == [*answers[:2], None, None]
        assert con.execute("SELECT look('a.png').result").fetchall() == [(answers[3],)]
        assert con.execute("SELECT look({bytes: ?, path: 'x'}).result", PHOTOS[2:3]).fetchall() == [
            (answers[2],)
        ]
    assert made and not any(any(shelf._owned.values()) for shelf in made)


@pytest.mark.parametrize("prefill_workers", [0, 1])
def test_a_cluster_gives_the_same_output(project, prefill_workers):
    (project.folder / "a.png").write_bytes(PHOTOS[0])
    cells = [{"bytes": None, "path": "a.png"}, *({"bytes": each} for each in (*PHOTOS[1:], cut_short()))]
    project.job(prompt="{{ image(photo) }}{{ text }}", temperature=0.7)
    alone = project.rows(["what"] * 5 + ["why"] * 5, photo=cells * 2).run(None)
    expected, backend = project.table(), InProcess()
    summary = run_on(project, backend, 2, prefill_workers, fresh=True)
    assert project.table() == expected and summary.errors == alone.errors == 2
    assert not any(any(each.worker._shelf._owned.values()) for each in backend.processes)


def test_a_server_gets_content_parts(project):
    (project.folder / "shown.png").write_bytes(PHOTOS[3])
    example = {"input": {"photo": "shown.png", "text": "A"}, "output": "a" * 12}
    replies = iter(["?", "b" * 12, "c" * 12])
    with serving(lambda prompt: next(replies)) as server:
        project.job(
            model=server.model(concurrency=1), examples=[example], prompt="{{ text }}: {{ image(photo) }}\n"
        )
        project.rows(["B", "C", "D"], photo=[PHOTOS[0], cut_short(), None]).run(None)
        assert project.run(None).generated == 0
    assert project.column("_status") == ["ok", "error", "ok"] and "damaged" in project.column("_error")[1]
    first, plain, again = sorted((body["messages"] for body in server.bodies), key=len)
    assert [picture_of(turn["content"][1]) for turn in first[::2]] == [PHOTOS[3], PHOTOS[0]]
    assert first[2]["content"][0] == {"type": "text", "text": "B: "} and len(first[2]["content"]) == 2
    assert plain[2]["content"] == "D: \n" and again[:3] == first


def test_a_server_whose_model_sees_no_pictures_refuses_the_job(project):
    def blind(body):
        return "image_url" in json.dumps(body) and error(400, "It is not a multimodal model")

    with serving(dialect=blind) as server, pytest.raises(JobError, match="multimodal.*sees pictures"):
        project.job(model=server.model()).rows(photo=PHOTOS).run(None)
    assert not project.output.exists()


def test_a_model_that_reads_only_text_is_refused_before_any_work(project, tiny_model):
    project.job(model=str(tiny_model)).rows(photo=PHOTOS)
    with duckdb.connect() as con:
        for attempt in (batchgen.run, batchgen.plan, lambda job: batchgen.register(con, "f", job)):
            with pytest.raises(JobError, match=r"model: the prompt has `image\(\)`.*reads only text"):
                attempt(project.file)
    assert not project.output.exists()


def test_plan_counts_the_tokens_that_a_run_has(project):
    questions = {name: {"prompt": name, "regex": "[a-z]"} for name in ("what", "how")}
    project.job(prompt="{{ image(photo) }}", regex=None, questions=questions)
    plan = batchgen.plan(project.rows(photo=[*PHOTOS, PHOTOS[0], b"\xff\0"]).file)
    summary = project.run(None)
    assert (plan.distinct_prompts, plan.duplicates, plan.unrenderable) == (8, 2, 2)
    assert plan.prompt_tokens == summary.prompt_tokens
    assert plan.unique_prompt_tokens == summary.prompt_tokens - summary.shared_tokens
    assert re.match(r"\[picture \w{8}, 48x40\]", plan.prefix_groups[0].text)


def test_text_that_looks_like_a_picture_stays_text(project):
    marker = Picture(shelves.digest_of(PHOTOS[0]), 0, 48, 40).marker
    project.job(prompt="<image>{{ image(photo, size=32) }}{{ text }}")
    texts = ["<image><global-img>", marker, "{{ image(photo) }}"]
    for text, prompt in zip(texts, shown(project, texts=texts, photo=PHOTOS[:1] * 3), strict=True):
        assert prompt.prompt.count("picture tokens") == 1 and "user: <image><fake" in prompt.prompt
        assert (
            "[4 picture tokens]<fake_token_around_image>" + text.replace("\ufdd1", "\ufffd") in prompt.prompt
        )
    assert project.run(None).ok == 3
    with serving(lambda prompt: "a" * 12) as server:
        project.job(model=server.model()).run(None)
    contents = [body["messages"][0]["content"] for body in server.bodies]
    assert [[part["type"] for part in each] for each in contents] == [["text", "image_url", "text"]] * 3


@pytest.mark.parametrize("prompt", ["{{ text }}", "{{ image(photo) }}{{ text }}"])
def test_a_rejected_answer_that_looks_like_a_picture_stays_text(project, prompt):
    """A quote may have anything that its cell has."""
    job = load_job(project.job(prompt=prompt).rows(["a"], photo=PHOTOS[:1]).file)
    with inspect_workspace(job) as work:
        encoder = work.prompters[0].question.compiled.encoder
    tokens = encoder.encode_with("a", Picture("0" * 32, 0, 48, 40).marker, "No.")
    assert max(tokens) < FIRST_PICTURE_TOKEN


def test_a_long_row_loses_text_and_never_a_part_of_its_picture(project):
    project.job(prompt="{% for each in photos %}{{ image(each) }}{% endfor %}{{ image(big) }}{{ text }}")
    big = saved(noise(0), "BMP")  # of more bytes than the text has characters
    columns = {"texts": ["moss " * 1100, "tide"], "photos": [[big], PHOTOS * 5], "big": [big, None]}
    assert all("size=512" in each.problem for each in shown(project, **columns))
    cut, too_many = shown(project.job(on_overflow="truncate"), **columns)
    assert cut.prompt.count("[4 picture tokens]") == 20 and "`text` from 5,500 to" in cut.problem
    assert too_many.prompt is None


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"prompt": "{{ image(photo) | upper }}"}, "must stand alone"),
        ({"prompt": "{{ fields(a=image(photo)) }}"}, "must stand alone"),
        ({"prompt": "{% set x %}{{ image(photo) }}{% endset %}{{ x }}"}, "must stand alone"),
        ({"prompt": "{{ image(photo, 512) }}"}, "takes one column"),
        ({"prompt": "{{ image('photo') }}"}, r"Write image\(row\['photo'\]\)"),
        ({"prompt": "{{ image(photo, size=0) }}"}, "from 16 to 4096"),
        ({"prompt": "{{ image(foto) }}"}, "no column `foto`"),
        (
            {"examples": [{"input": {"photo": "no.png"}, "output": "a" * 12}]},
            "'no.png' in `photo` is not found",
        ),
        ({"cascade": {"agreement": 0.9}}, "cascade: its student reads only text"),
        ({"labels": {"input": "in.parquet", "nearest": 2}}, "labels.nearest: compares rows by their text"),
        ({"engine": {"speculate": "some/model"}}, "a draft model cannot see"),
        ({"engine": {"tensor_parallel": 2}}, "a sharded model cannot see"),
    ],
)
def test_what_cannot_work_is_refused(project, keys, problem):
    with pytest.raises(JobError, match=problem):
        batchgen.plan(project.job(**keys).rows(photo=PHOTOS).file)


def test_labels_take_the_models_place_but_cannot_be_tuned_on(project, answers):
    project.job(labels="in.parquet").rows(photo=PHOTOS[:2], gold_result=["z" * 12, None]).run(None)
    assert project.column("result") == ["z" * 12, answers[1]]
    with pytest.raises(JobError, match="only prompts of text can be tuned on"):
        batchgen.tune(project.file, project.folder / "adapter")


def test_a_column_or_macro_named_image_is_what_it_was(project):
    for prompt in ("{{ image }}!", "{% macro image(x) %}{{ x }}!{% endmacro %}{{ image(row.image) }}"):
        assert "user: a.png!" in shown(project.job(prompt=prompt), image=["a.png"])[0].prompt


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        (
            {"image": [{"bytes": PHOTOS[0], "path": None}], "size": [3]},
            "{{ image(image, size=512) }}Describe",
        ),
        ({"my photo": PHOTOS[:1], "t": ["It is a lamp."]}, "{{ image(row['my photo'], size=512) }}{{ t }}"),
        ({"file": ["a.PNG"]}, "{{ image(file, size=512) }}Describe"),
        ({"file": ["a.PNG"], "t": ["It is a lamp."]}, "{{ t }}"),
        ({"file": ["http://127.0.0.1/a.png"]}, "{{ file }}"),
    ],
)
def test_init_shows_a_column_of_pictures(project, cli, columns, prompt):
    project.rows(**columns)
    cli("init", project.folder / "in.parquet", "--job", file := project.folder / "new.yaml")
    job = load_job(file)
    assert job.prompt.startswith(prompt) and ("SmolVLM" in job.model.name) == ("image(" in prompt)
