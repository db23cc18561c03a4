"""What the host does around steps that are too small for two halves to take turns."""

import pytest

from batchgen.engine.gpu.engine import OverlappingEngine
from batchgen.engine.sampler import choose_tokens
from batchgen.grammar import AnswerGuide
from benchmarks import host
from tests.support.jobs import echo, obj
from tests.support.scripted import Replier


class Card:
    """An engine starter. `before_launch` is given the number of the step."""

    def __init__(self, reply, before_launch=lambda number: None):
        self.reply, self.before_launch = reply, before_launch
        self.sizes, self.in_flight = [], []

    def __call__(self, *settings):
        plain = Replier(self.reply)(*settings)

        def launch(batch, choices):
            self.before_launch(len(self.sizes))
            self.sizes.append(len(choices))
            hidden = plain.model.forward(batch, plain.cache)
            self.in_flight.append(choose_tokens(plain.model.head, hidden, choices))
            return self.in_flight.pop

        pool, limits = plain.scheduler.pool, plain.scheduler.limits
        return OverlappingEngine(plain.model, pool, limits, None, lambda cache: launch, step_cost=10**6)


def yes_or_no(project, rows, max_sequences):
    engine = {"max_sequences": max_sequences, "max_batch_tokens": 8192}
    return project.job(schema=None, choices=["yes", "no"], engine=engine).rows(list(map(str, range(rows))))


def test_the_card_has_a_step_while_answers_are_validated(project, monkeypatch):
    card, seen, validate = Card(echo), [], AnswerGuide.answer
    monkeypatch.setattr(AnswerGuide, "answer", lambda own: seen.append(len(card.in_flight)) or validate(own))
    texts = ["heron " * count for count in range(1, 7)]
    project.job(engine={"max_sequences": 2}).rows(texts).run(None, start_engine=card)
    assert project.column("said") == texts and seen == [1, 1, 1, 1, 1, 0]


def test_that_step_is_full(project):
    yes_or_no(project, 600, 100).run(None, start_engine=(card := Card(lambda prompt: "yes")))
    assert card.sizes == [100] * 6


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_what_stops_that_step_loses_none_of_those_answers(project, kind):
    def stop(number):
        if number == 2:
            raise kind

    with pytest.raises(kind):
        yes_or_no(project, 20, 4).run(None, start_engine=Card(lambda prompt: "yes", stop))
    assert project.run(lambda prompt: "yes").reused == 8


def test_the_benchmark_replays_its_first_run(project):
    schema = obj(said={"type": ["string", "null"], "x-quote": "text"})
    project.job(schema=schema).rows(["the heron waits", "moss"], gold_said=["heron", None])
    case, stand_ins = host.Case(project.file, None, ()), {}
    first, second = (host.measure(case, stand_ins) for _ in range(2))
    assert first["answers"] == second["answers"] and first["rate"] > 0
