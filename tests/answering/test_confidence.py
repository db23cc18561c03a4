"""`confidence` and `calibrate`, under a model whose probabilities are known."""

import json

import numpy as np
import pytest

from batchgen.engine.core import Engine
from batchgen.engine.pages import PagePool
from batchgen.engine.scheduler import Limits
from tests.support.jobs import Project, obj
from tests.support.models import CHATML, write_model
from tests.support.scripted import Replier, ScriptedModel, last_user_turn


class Mixture(Replier):
    """A model that writes each of `reply(prompt)`, a map of answers, with the probability given there."""

    def __call__(self, model, precision, settings, demand):
        self.starts += 1
        vocabulary, width = model.vocabulary, model.config.vocab_size
        pieces = [vocabulary.decode([t]) if vocabulary.is_ordinary(t) else b"\0" for t in range(width)]

        def script(context):
            before, _, written = (
                vocabulary.decode(context).replace(b"\xff", b"").rpartition(self.opener.encode())
            )
            mass = np.full(width, 1e-12)
            for answer, share in self.reply(last_user_turn(before.decode())).items():
                if (rest := answer.encode()).startswith(written):
                    fits = [len(piece) * rest[len(written) :].startswith(piece) for piece in pieces]
                    mass[np.argmax(fits) if any(fits) else model.end_tokens[0]] += share
            return np.log(mass)

        return Engine(ScriptedModel(script), PagePool(999), Limits(512, 64))


def independent(**fields):
    """Every combination of the fields' values, as JSON, with the product of their probabilities."""
    answers = [({}, 1.0)]
    for name, values in fields.items():
        answers = [
            (a | ({} if v is ... else {name: v}), p * q) for a, p in answers for v, q in values.items()
        ]
    return {json.dumps(answer, ensure_ascii=False): share for answer, share in answers}


def test_each_field_has_the_probability_of_its_own_choices(project):
    fields = {
        "naïve": {'say "é"': 0.7, "say so": 0.3},
        "count": {1: 0.6, 12: 0.4},
        "wet": {True: 0.9, False: 0.1},
        "kind": {"pub": 0.55, None: 0.45},
    }
    schema = obj(
        naïve={"type": "string"},
        count={"type": "integer"},
        wet={"type": "boolean"},
        kind={"enum": ["pub", None]},
    )
    project.job(schema=schema, confidence=True, prefix="a_").rows(["x", None])
    project.run(Mixture(lambda text: independent(**fields)))
    assert project.table().column_names[-1] == "_confidence"
    found, skipped = project.column("_confidence")
    assert found == pytest.approx({"a_naïve": 0.7, "a_count": 0.6, "a_wet": 0.9, "a_kind": 0.55}, abs=1e-4)
    assert skipped is None


def test_a_field_left_out_has_the_probability_of_leaving_it_out(project):
    schema = obj(a={"type": "boolean"}, b={"type": "boolean"}) | {"required": ["a"]}
    project.job(schema=schema, confidence=True).rows(["x"])
    project.run(Mixture(lambda text: independent(a={True: 1}, b={...: 0.8, True: 0.2})))
    assert project.column("_confidence") == [pytest.approx({"a": 1, "b": 0.8}, abs=1e-4)]


def test_a_filled_field_has_no_confidence(project):
    project.job(schema=obj(wet={"type": "boolean"}, why={"type": "string"}), confidence=True, max_tokens=30)
    project.rows(["x"]).run(
        Mixture(lambda text: independent(wet={True: 0.75, False: 0.25}, why={"ab" * 99: 1}))
    )
    assert project.column("_confidence") == [{"wet": pytest.approx(0.75, abs=1e-4), "why": None}]


def test_a_detour_moves_no_choice_to_another_field(project):
    schema = obj(n={"type": "integer"}, m={"type": "integer"}, s={"type": "string"}, wet={"type": "boolean"})
    answers = {
        f'{{"n": 97.777777777, "m": {m}, "s": "{s}", "wet": {wet}}}': p * q * r
        for m, p in {"1,234,567": 0.6, "1,234,999": 0.4}.items()
        for s, q in {r"C:\a\b\c\d\e": 0.7, r"C:\a\b\c\d\g": 0.3}.items()
        for wet, r in {"true": 0.9, "false": 0.1}.items()
    }
    project.job(schema=schema, confidence=True).rows(["x"]).run(Mixture(lambda text: answers))
    assert (project.column("m"), project.column("s")) == ([1234567], [r"C:\a\b\c\d\e"])
    assert project.column("_confidence") == [
        pytest.approx({"n": None, "m": 0.6, "s": 0.7, "wet": 0.9}, abs=1e-4)
    ]


def test_thinking_is_no_part_of_a_questions_confidence(tmp_path):
    project = Project(tmp_path, write_model(tmp_path / "model", chat_template=CHATML + "<think>"))
    project.job(
        schema=None, thinking=30, confidence=True, questions={"q": {"prompt": "?", "choices": ["no", "not"]}}
    )
    answers = {"a</think>\n\nno": 0.48, "a</think>\n\nnot": 0.12, "b</think>\n\nno": 0.4}
    project.rows(["x"]).run(Mixture(lambda text: answers, opener="<think>"))
    assert project.column("q")[0]["_confidence"] == pytest.approx({"result": 0.8}, abs=1e-4)


LABELS = ["red", "green dark", "green light", "blue"]


def biased(text):
    """It knows the right label, but likes some far more than others."""
    likes = {"red": 60, "green dark": 12, "green light": 1, "blue": 2}
    weights = {label: like * (3 if text.startswith(label) else 1) for label, like in likes.items()}
    return {label: weight / sum(weights.values()) for label, weight in weights.items()}


@pytest.mark.parametrize("as_json", [False, True])
def test_calibration_divides_out_the_favour_and_is_kept(project, as_json):
    def reply(text):
        return {json.dumps({"result": k}) if as_json else k: v for k, v in biased(text).items()}

    project.job(
        **{"schema": obj(result={"enum": LABELS})} if as_json else {"schema": None, "choices": LABELS}
    )
    project.rows([f"{LABELS[n % 4]} {n}" for n in range(80)]).run(Mixture(reply))
    assert set(project.column("result")) == {"red"}

    assert project.job(calibrate=True).run(Mixture(reply), limit=1, output_named=True).generated == 1
    assert project.run(Mixture(reply)).generated == 79 and project.engine.starts == 1
    assert project.column("result") == LABELS * 20

    # A table of one label alone would give other priors, but the stored ones stand.
    assert project.rows([f"blue {n}" for n in range(40)]).run(Mixture(reply)).generated == 30
    assert project.column("result") == ["blue"] * 40


def test_calibration_says_when_it_has_nothing_to_correct(project, caplog):
    project.job(calibrate=True).rows(["a"]).run()
    assert project.column("said") == ["a"] and "no effect" in caplog.text


def test_calibration_finds_its_labels_after_a_detour_and_in_a_range(project):
    def reply(text):
        numbers = {"red": 41, "green dark": 42, "green light": 43, "blue": 57}
        return {f'{{"s": "a "]" b", "n": {numbers[k]}}}': v for k, v in biased(text).items()}

    schema = obj(s={"type": "string"}, n={"type": "integer", "minimum": 0, "maximum": 100})
    project.job(schema=schema, calibrate=True).rows(
        [f'{label} {n} a "]" b' for label in LABELS for n in range(9)]
    )
    project.run(Mixture(reply))
    assert project.column("n") == [n for n in (41, 42, 43, 57) for _ in range(9)]
