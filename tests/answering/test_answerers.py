"""What every Answerer does. A new one joins by an entry in KINDS."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import pyarrow as pa
import pytest

from batchgen.answering.answerer import Prompt, answer_all
from batchgen.answering.retries import ATTEMPTS
from batchgen.engine.settings import Demand
from batchgen.errors import JobError
from batchgen.job.file import load_job
from batchgen.model.pinning import pinned_model
from batchgen.pipeline.answerers import open_answerer
from batchgen.questions.binding import bind, load_formats
from batchgen.server.answerer import ServerAnswerer
from batchgen.summary import Summary
from tests.cluster.support import InProcess, connected
from tests.support.chat_server import NAME, serving
from tests.support.jobs import echo, obj
from tests.support.scripted import Replier


@contextmanager
def local(reply):
    yield {}


@contextmanager
def cluster(reply):
    with connected(InProcess(), 3):
        yield {}


@contextmanager
def server(reply):
    with serving(reply) as scripted:
        yield {"model": scripted.model()}


@contextmanager
def server_in_step(reply):
    """It gives a few answers for each step, as an engine does. Left to itself, it may answer the whole table
    between two steps, and then no order of sending could keep a prefix in its small cache."""
    turns, step = threading.BoundedSemaphore(8), ServerAnswerer.step

    def step_with_turns(answerer):
        with suppress(ValueError):  # it has all of them again
            for _ in range(8):
                turns.release()
        return step(answerer)

    with (
        serving(lambda prompt: turns.acquire() and reply(prompt)) as scripted,
        patch.object(ServerAnswerer, "step", step_with_turns),
    ):
        yield {"model": scripted.model(concurrency=1)}


# Each kind's job keys; what must be in place while it runs, with the keys that only it knows; and its start.
STARTS_ENGINE = "tests.support.scripted.Replier.__call__"
KINDS = {
    "local": ({}, local, STARTS_ENGINE),
    "cluster": ({"cluster": {"workers": 3}}, cluster, STARTS_ENGINE),
    "server": (
        {"model": {"name": NAME, "server": "http://127.0.0.1:1/v1"}},
        server,
        "batchgen.server.client.Client.complete",
    ),
}


class Asking:
    def __init__(self, project, kind):
        self._project = project
        self._keys, self.surroundings, self.start = KINDS[kind]
        self.summary, self.loads = Summary(), []

    def prompts(self, texts, **keys):
        job = load_job(self._project.keys | self._keys | keys)
        [prompter] = bind(job, pinned_model(job, None), load_formats(job), pa.schema({"text": "utf8"}))
        return [Prompt(prompter.question.key(text), prompter.question, text) for text in texts]

    @contextmanager
    def open(self, count, reply=echo):
        self.engine = Replier(reply)
        with self.surroundings(reply) as keys:
            job = load_job(self._project.keys | self._keys | keys)
            model, demand = pinned_model(job, None), Demand(count, 256, 0)
            with open_answerer(
                job, model, demand, self.summary, self.engine, lambda: self.loads.append(1)
            ) as answerer:
                yield answerer


@pytest.fixture(params=KINDS)
def asking(request, project):
    return Asking(project, request.param)


def finished(answerer, prompts):
    return [each for step in answer_all(answerer, prompts) for each in step]


def said(answered):
    return sorted(json.loads(each.answer.text)["said"] for each in answered)


def test_nothing_starts_without_a_prompt(asking):
    with asking.open(0) as answerer:
        assert answerer.hungry and not answerer.busy and answerer.step() == []
    assert not asking.engine.starts and not asking.loads


def test_each_prompt_comes_back_once_with_its_own_answer(asking):
    prompts = asking.prompts(sorted(f"row {number}" for number in range(300)))
    with asking.open(len(prompts)) as answerer:
        answered = finished(answerer, prompts)
        assert answerer.hungry and not answerer.busy
    assert sorted((each.prompt for each in answered), key=lambda prompt: prompt.text) == prompts
    for each in answered:
        assert (each.answer.key, each.answer.status) == (each.prompt.key, "ok")
        assert json.loads(each.answer.text) == {"said": each.prompt.text}
    summary = asking.summary
    assert (summary.generated, summary.retries, asking.loads) == (300, 0, [1])
    assert summary.prompt_tokens == sum(each.answer.prompt_tokens for each in answered) > 0


def test_it_stops_being_hungry(asking):
    prompts = asking.prompts([f"row {number}" for number in range(600)])
    with asking.open(len(prompts)) as answerer:
        answerer.submit(prompts)
        assert answerer.busy and not answerer.hungry


def test_questions_may_come_at_any_time(asking):
    first = asking.prompts(["red", "green"])
    second = asking.prompts(["blue"], schema=obj(said={"enum": ["blue", "grey"]}))
    with asking.open(3) as answerer:
        assert said(finished(answerer, first)) == ["green", "red"]
        assert said(finished(answerer, second + first[:1])) == ["blue", "red"]


def test_after_cancel_it_answers_only_what_comes_next(asking):
    dropped, wanted = asking.prompts([f"row {number}" for number in range(40)]), asking.prompts(["moss"])
    with asking.open(41) as answerer:
        answerer.submit(dropped)
        answerer.step()
        answerer.cancel()
        assert not answerer.busy
        assert said(finished(answerer, wanted)) == ["moss"]


def test_an_answer_that_stays_invalid_is_tried_again_and_then_an_error(asking):
    [prompt] = asking.prompts(["x"], schema=None, regex=r"(\w)\1")
    with asking.open(1, lambda prompt: "ab") as answerer:
        [answered] = finished(answerer, [prompt])
    assert replace(answered.prompt, attempt=0) == prompt
    assert answered.answer.status == "error" and f"after {ATTEMPTS} attempts" in answered.answer.error
    assert (asking.summary.generated, asking.summary.retries) == (1, ATTEMPTS - 1)


def test_a_later_attempt_finds_its_prefix_in_the_cache(asking):
    if asking.surroundings is server:
        asking.surroundings = server_in_step
    texts = sorted(f"{number} {'q z ' * 40}" for number in range(240))
    with asking.open(len(texts), lambda prompt: "ab") as answerer:
        finished(answerer, asking.prompts(texts, schema=None, regex=r"(\w)\1"))
    assert asking.summary.retries > len(texts) and asking.summary.computed_tokens < len(texts) * 300


def test_it_answers_again_after_a_start_that_failed(asking):
    with asking.open(2) as answerer:
        with (
            patch(asking.start, side_effect=JobError("no weights")),
            pytest.raises(JobError, match="no weights"),
        ):
            finished(answerer, asking.prompts(["red"]))
        answerer.cancel()
        assert said(finished(answerer, asking.prompts(["moss"]))) == ["moss"]


def test_an_answer_that_runs_out_of_tokens_is_closed_and_marked(asking):
    with asking.open(1) as answerer:
        [answered] = finished(answerer, asking.prompts(["q z " * 12], max_tokens=20))
    assert (answered.answer.status, answered.answer.filled) == ("truncated", ("said",))
    assert answered.prompt.text.startswith(json.loads(answered.answer.text)["said"])


@pytest.mark.parametrize("asking", ["local", "cluster"], indirect=True)  # a job with a server refuses it
def test_calibration_gets_the_odds_of_each_label(asking):
    [prompt] = asking.prompts(["red"], schema=None, choices=["red", "green"])
    with asking.open(1, lambda prompt: "red") as answerer:
        [answered] = finished(answerer, [replace(prompt, wants_odds=True)])
    labels, probabilities = answered.odds[0]
    assert labels.endings == (b"red", b"green") and sum(probabilities.values()) == pytest.approx(1)
