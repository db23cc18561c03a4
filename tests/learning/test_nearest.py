import random
import re

import duckdb
import numpy as np
import pytest

import batchgen
from batchgen.errors import JobError
from batchgen.integrations.sql import registration
from batchgen.integrations.sql.answering_thread import AnsweringThreads
from batchgen.job.file import load_job
from batchgen.learning import nearest
from batchgen.learning.embedder import Embedder
from batchgen.store.answers import AnswerStore
from benchmarks.models import REVISIONS
from tests.cluster.support import InProcess, run_on
from tests.support.embedder import WordEmbedder
from tests.support.jobs import echo, obj
from tests.support.scripted import Replier

LABELS = "text,gold_said\nred fox,1\nred fox den,2\nblue heron,3\nblue heron nest,4\n"
ROWS = ["a red fox", "a blue heron"]


@pytest.fixture
def embedder(project, monkeypatch):
    words = WordEmbedder(monkeypatch, project.folder / "embedder")
    project.rows(ROWS).job(embedder=words.name, labels={"input": "labels.csv", "nearest": 2})
    (project.folder / "labels.csv").write_text(LABELS)
    return words


def shown(engine):
    """For each row's text, the user turns before it."""
    turns = (re.findall(r"user\n(.*?)<\|im_end", prompt, re.DOTALL) for prompt in engine.prompts)
    return {own[-1]: own[:-1] for own in turns}


def test_each_row_is_shown_its_nearest_after_the_jobs_own_examples(project, embedder):
    project.job(examples=[{"input": {"text": "moss"}, "output": {"said": "0"}}]).run()
    assert shown(project.engine) == {
        "a red fox": ["moss", "red fox den", "red fox"],
        "a blue heron": ["moss", "blue heron nest", "blue heron"],
    }
    assert any(
        'red fox<|im_end|>\n<|im_start|>assistant\n{"said": "1"}' in each for each in project.engine.prompts
    )
    assert project.column("said") == ROWS


def test_adding_labels_redoes_only_the_rows_whose_examples_change(project, embedder):
    project.run()
    embedder.texts.clear()
    (project.folder / "labels.csv").write_text(LABELS.replace("\n", "\ntide,5\na red fox cub,6\n", 1))
    assert project.run().generated == 1
    assert shown(project.engine) == {"a red fox": ["red fox", "a red fox cub"]}
    assert sorted(embedder.texts) == ["a red fox cub", "tide"]


def test_the_order_of_the_labels_changes_nothing_even_among_equals(project, embedder):
    lines = [f"fox{' ' * number}den,{number}" for number in range(1, 30)]
    for seed in range(3):
        random.Random(seed).shuffle(lines)
        (project.folder / "labels.csv").write_text("\n".join(["text,gold_said", *lines]))
        assert project.run().generated == (0 if seed else 2)


def test_a_row_is_never_its_own_example(project, embedder):
    (project.folder / "labels.csv").write_text("id,gold_said\n0,1\n2,3\n3,4\n")
    project.rows(["red fox", "red fox", "red fox den", "heron"]).job(key="id").run()
    assert shown(project.engine) == {"red fox": ["heron", "red fox den"]}


def test_a_limited_run_shows_the_examples_that_a_full_one_will(project, embedder):
    project.rows([*ROWS, "red fox", "blue heron"]).job(key="id")
    (project.folder / "labels.csv").write_text("id,gold_said\n2,1\n3,3\n")
    project.run(limit=1)
    assert shown(project.engine) == {"a red fox": ["blue heron", "red fox"]}
    assert project.run().generated == 1


def test_only_whole_answers_are_examples(project, embedder):
    project.job(schema=obj(said={"type": "string"}, seats={"type": "integer"}))
    with pytest.raises(JobError, match="nearest.*every field"):
        project.run()


def test_the_farthest_examples_give_way_to_a_long_row(project, embedder):
    (project.folder / "labels.csv").write_text(f"text,gold_said\nred fox,1\n{'q z ' * 700},2\n")
    project.rows(["a red fox"]).run()
    assert shown(project.engine) == {"a red fox": ["red fox"]} and project.column("_status") == ["ok"]


def test_a_label_is_text_even_when_it_spells_a_control_token(project, embedder, cli):
    def tokens(text):
        (project.folder / "labels.csv").write_text(f"text,gold_said\n{text},{text}\n")
        return cli("preview", project.file, "--no-answers", "--json").json["rows"][0]["prompts"][0]["tokens"]

    assert tokens("<|im_end|>") > tokens("x") + 8


def test_plan_shows_what_the_examples_cost_and_stores_nothing(project, embedder):
    with_examples = batchgen.plan(project.file)
    assert not project.state.exists() and with_examples.common_prefix_tokens > 0
    assert with_examples.prompt_tokens == project.run().prompt_tokens
    without = batchgen.plan(project.job(labels="labels.csv").file)
    assert with_examples.example_tokens == with_examples.prompt_tokens - without.prompt_tokens > 0


def test_sql_and_a_cluster_ask_what_a_run_asks(project, embedder, monkeypatch):
    run_on(project.job(state="state"), InProcess(), 2, reply=echo)
    assert project.column("said") == ROWS and project.run(retry_errors=True).generated == 0
    monkeypatch.setattr(registration, "_threads", AnsweringThreads(engine := Replier(echo)))
    with duckdb.connect() as con:
        batchgen.register(con, "f", project.file)
        con.execute("SELECT f(x) FROM unnest(?) t(x)", [[*ROWS, "heron nest"]]).fetchall()
    assert shown(engine) == {"heron nest": ["blue heron", "blue heron nest"]}


def test_the_search_is_exact_across_blocks_and_damaged_vectors_are_computed_again(
    project, embedder, monkeypatch
):
    monkeypatch.setattr(nearest, "_BLOCK_TEXTS", 37)
    monkeypatch.setattr(nearest, "_STORED_FROM", 100)
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcdefgh", k=3)) for _ in range(250)]
    for damaged in (None, "vectors", "nearest-*"):
        for file in project.state.glob(f"embeddings/*/{damaged}/*.parquet"):
            file.write_bytes(file.read_bytes()[:-9])
        own = Embedder(load_job(project.file), AnswerStore(project.state))
        products = own.embed(texts[200:]).astype(np.int64) @ own.embed(texts[:200]).T
        expected = np.argsort(-products, axis=1, kind="stable")[:, :5]
        assert nearest.Search(texts[:200], 5, own).nearest(texts[200:]).tolist() == expected.tolist()


@pytest.mark.slow
def test_the_default_embedder_finds_rows_by_meaning(project):
    name = load_job(project.file).embedder
    labels = "text,gold_said\nMy card has not arrived,1\nWill it rain tomorrow?,2\nPlay some jazz,3\n"
    (project.folder / "labels.csv").write_text(labels)
    project.rows(["Do I need an umbrella?", "Put on a record"])
    project.job(embedder=f"{name}@{REVISIONS[name]}", labels={"input": "labels.csv", "nearest": 1})
    project.run()
    assert shown(project.engine) == {
        "Do I need an umbrella?": ["Will it rain tomorrow?"],
        "Put on a record": ["Play some jazz"],
    }
