"""Pictures on batchgen's own engine, against transformers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import batchgen
from batchgen.answering.answerer import Prompt
from batchgen.answering.engines import Engines
from batchgen.answering.pictures import placed
from batchgen.engine import pictures as picture_tokens
from batchgen.engine.models import vision
from batchgen.engine.pictures import FIRST_PICTURE_TOKEN, PictureTokens
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.settings import Demand
from batchgen.job.file import load_job
from batchgen.pipeline.workspace import inspect_workspace
from benchmarks.models import REVISIONS, SMOL_VLM, pinned
from tests.support.jobs import obj
from tests.support.pictures import TILE_TOKENS, Reference, cut_short, noise, saved, write_seeing_model

SHAPES = [(48, 40), (40, 48), (1, 1), (3, 3), (300, 1), (3, 300), (97, 33), (64, 64)]


def photos(count):
    return [saved(noise(seed)) for seed in range(count)]


@pytest.fixture
def tiles(monkeypatch):
    """A list that grows by one for each tile that the tower computes."""
    seen, tower = [], vision.VisionTower.__call__
    monkeypatch.setattr(vision.VisionTower, "__call__", lambda *both: seen.append(1) or tower(*both))
    return seen


def assert_as_transformers(project, reference, cases, **options):
    """Each case is a row and its turns. The prompt's tokens and the next token's probabilities must agree."""
    project.rows(**{column: [cell] for column, cell in cases[0][0].items()})
    with inspect_workspace(job := load_job(project.file)) as work:
        [prompter], model = work.prompters, work.state.model
        engine = Engines()(model, job.model.precision, job.engine, Demand.unplanned(1024))
        for row, turns in cases:
            text, inputs = prompter.prompt(row).text, reference.inputs(*turns, **options)
            [tokens] = prompter.question.compiled.encoder.encode([text])
            placeholder = reference.model.config.image_token_id
            plain = [placeholder if token >= FIRST_PICTURE_TOKEN else token for token in tokens]
            assert plain == inputs["input_ids"][0].tolist()
            tokens = placed(engine, Prompt(b"", prompter.question, text), tokens)
            [done] = engine.generate([Request(tokens, AnyToken(256), 1, record=True)])
            with torch.inference_mode():
                expected = reference.model(**inputs).logits[0, -1, :256].softmax(0)
            np.testing.assert_allclose(done.decisions[0].unsteered, expected, rtol=1e-3)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_picture_of_any_shape_is_seen_as_transformers_sees_it(project, reference, kernels):
    project.job(engine={"kernels": kernels, "max_batch_tokens": 23})  # steps end within tiles
    pictures = [noise(seed, *shape) for seed, shape in enumerate(SHAPES)]
    cases = [({"photo": saved(each)}, [("user", each, "What is it?")]) for each in pictures]
    assert_as_transformers(project, reference, cases)


def test_so_are_several_among_text_and_examples(project, reference):
    one, two, shown = noise(1), noise(2, 20, 90), noise(3)
    shown.save(project.folder / "shown.png")
    example = {"input": {"a": "shown.png", "b": None}, "output": "aaaaaabbbbbb"}
    project.job(system="Look.", prompt="Is {{ image(a) }} like\n{{ image(b) }}?", examples=[example])
    start = [("system", "Look."), ("user", "Is ", shown, " like\n?"), ("assistant", "aaaaaabbbbbb")]
    cases = [
        ({"a": saved(one), "b": [saved(two), saved(one)]}, [("user", "Is ", one, " like\n", two, one, "?")]),
        ({"a": saved(two), "b": None}, [("user", "Is ", two, " like\n?")]),
    ]
    assert_as_transformers(project, reference, [(row, start + turns) for row, turns in cases])


@pytest.mark.parametrize(("size", "edge"), [(20, 32), (33, 64)])
def test_a_size_is_the_processors_longest_edge_in_whole_tiles(project, reference, size, edge):
    project.job(prompt=f"{{{{ image(photo, size={size}) }}}}")
    cases = [({"photo": saved(noise(0))}, [("user", noise(0))])]
    assert_as_transformers(project, reference, cases, size={"longest_edge": edge})


def test_smolvlm2_is_the_same_but_for_its_name(project, tmp_path):
    folder = write_seeing_model(tmp_path / "model", "smolvlm")
    project.job(model={"name": str(folder), "dtype": "float32"})
    cases = [({"photo": saved(noise(0))}, [("user", noise(0), "What is it?")])]
    assert_as_transformers(project, Reference(folder), cases)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}])
def test_answers_depend_on_neither_neighbours_nor_room_in_the_cache(project, sampling, monkeypatch):
    cells = photos(8)
    project.job(**sampling).rows(photo=cells).run(None)
    expected = project.column("result")
    assert len(set(expected)) == 8
    monkeypatch.setattr(vision, "KEPT_BYTES", 2 * TILE_TOKENS * 64 * 4)
    project.job(engine={"kv_cache": "200KB", "max_batch_tokens": 17, "speculate": "always"})
    project.rows(photo=cells[:2:-1]).run(None, fresh=True)
    assert project.column("result") == expected[:2:-1]


def test_questions_share_a_picture_and_two_pictures_share_nothing(project, tiles):
    questions = {name: {"prompt": name, "regex": "[a-z]{12}"} for name in ("what", "where", "when")}
    project.job(prompt="{{ image(photo) }}", regex=None, questions=questions)
    summary = project.rows(photo=photos(4) * 2).run(None)
    assert (summary.generated, len(tiles)) == (12, 4 * 10)
    assert summary.shared_tokens > 4 * 2 * 10 * TILE_TOKENS
    shared = project.table()
    project.job(engine={"share_prefixes": False}).run(None, fresh=True)
    assert project.table() == shared and len(tiles) == 2 * 4 * 10


def test_a_picture_that_breaks_off_fails_its_rows_alone(project):
    good = photos(2)
    project.rows(photo=good).run(None)
    first, second = project.column("result")
    project.job(prompt="{{ image(photo) }}{{ text }}")
    project.rows(["What is it?"] * 3 + ["Why?"], photo=[good[0], cut_short(), good[1], cut_short()])
    project.run(None, fresh=True)
    assert project.column("result") == [first, None, second, None]
    assert all("the picture is damaged: image file is truncated" in e for e in project.column("_error")[1::2])
    assert project.run(None).generated == 0


def test_a_rejected_answer_is_shown_beside_its_picture(project, tiles):
    seen = []
    keys = {key: project.keys[key] for key in ("model", "prompt", "regex")}
    table = batchgen.generate(
        {"photo": photos(1)}, check=lambda a, _: seen.append(a) or len(seen) > 1, **keys
    )
    assert table["result"].to_pylist() == seen[1:] and len(tiles) == 10


def test_int8_leaves_the_tower_exact(project, seeing_model):
    def embedded(**precision):
        job = load_job(project.job(model=project.keys["model"] | precision).rows(photo=[b""]).file)
        with inspect_workspace(job) as work:
            engine = Engines()(work.state.model, job.model.precision, job.engine, Demand.unplanned(64))
        pixels = np.random.default_rng(0).random((1, 3, 32, 32), np.float32)
        first = engine.cache.pictures.place("one", lambda: pixels, list).first_token
        return engine.cache.pictures.embed(first + torch.arange(4), torch.zeros(1, 64), torch.float32)

    assert (exact := embedded()).any() and torch.equal(embedded(quantize="int8"), exact)


def test_ids_are_kept_while_in_use_and_are_given_again_only_after_their_pages_are_dropped(monkeypatch):
    monkeypatch.setattr(picture_tokens, "_REMEMBERED", 2)
    monkeypatch.setattr(picture_tokens, "_SLOTS", 8)
    table, with_pages, latest = PictureTokens(), set(), []

    def forget():
        with_pages.intersection_update(latest[-2:])

    held = table.place("held", list, forget)
    for number in range(30):
        latest.append(first := table.place(number, list, forget).first_token)
        assert first not in with_pages and first != held.first_token
        with_pages.add(first)
    assert table.place(29, list, forget).first_token == latest[-1]
    assert table.place("held", list, forget) is held is table.find(held.first_token + 5)
    with pytest.raises(KeyError):
        table.find(latest[-2])


def test_a_picture_finds_no_pages_of_the_last_one_that_had_its_ids(project, monkeypatch):
    monkeypatch.setattr(picture_tokens, "_REMEMBERED", 1)
    monkeypatch.setattr(picture_tokens, "_SLOTS", 3)
    with inspect_workspace(job := load_job(project.rows(photo=photos(1)).file)) as work:
        [prompter], model = work.prompters, work.state.model
        engine = Engines()(model, job.model.precision, job.engine, Demand.unplanned(1024))
        engine.scheduler.pool.max_idle = engine.scheduler.pool.num_pages

        def shared(photo):
            prompt = Prompt(b"", prompter.question, prompter.prompt({"photo": photo}).text)
            tokens = placed(engine, prompt, prompter.question.compiled.encoder.encode([prompt.text])[0])
            [done] = engine.generate([Request(tokens, AnyToken(256), 1)])
            return done.num_shared - next(n for n, token in enumerate(tokens) if token >= FIRST_PICTURE_TOKEN)

        cells = photos(7)
        assert max(map(shared, cells)) == 0 < shared(cells[-1])


@pytest.mark.slow
def test_the_real_model_gives_transformers_greedy_answer():
    picture = Image.new("RGB", (200, 150), "white")
    ImageDraw.Draw(picture).ellipse((50, 25, 150, 125), "red")
    asked, reference = "What is in the picture?", Reference(SMOL_VLM, REVISIONS[SMOL_VLM], 64)
    expected = reference.answer(("user", picture, asked), max_tokens=8, size={"longest_edge": 512})
    questions = {
        "free": {"prompt": asked, "max_tokens": 8},
        "typed": {"prompt": "Give its colour.", "schema": obj(colour={"enum": ["green", "red", "blue"]})},
    }
    questions = {
        name: each | {"prompt": "{{ image(photo, size=512) }}" + each["prompt"]}
        for name, each in questions.items()
    }
    [row] = batchgen.generate(
        {"photo": [picture]}, model=pinned(SMOL_VLM) | {"dtype": "float32"}, system="", questions=questions
    ).to_pylist()
    assert row["free"]["result"].strip() == expected.strip() and row["typed"]["colour"] == "red"
