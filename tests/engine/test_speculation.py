"""When drafts are made, and that they save steps. test_scheduler.py shows that they change no answer."""

import random
import zlib

import numpy as np
import pytest

from batchgen.engine.core import Engine
from batchgen.engine.drafters import LookupDrafter, ModelDrafter
from batchgen.engine.pages import PagePool
from batchgen.engine.request import Request, Sampling
from batchgen.engine.scheduler import Limits
from batchgen.engine.speculation import Speculator
from tests.support.guides import FreeGuide
from tests.support.scripted import ScriptedModel

WIDTH, LENGTH = 200, 40


def copier(context):
    return np.eye(WIDTH)[context[-LENGTH]] * 8


def noise(context):
    return np.random.default_rng(zlib.crc32(bytes(context))).normal(size=WIDTH)


def prompts(count):
    rng = random.Random(0)
    return [rng.sample(range(WIDTH), LENGTH) for _ in range(count)]


def run(script, drafter, rows, *, max_sequences=64, temperature=0.0):
    engine = Engine(
        ScriptedModel(script), PagePool(999), Limits(512, max_sequences), drafter and Speculator(drafter, 24)
    )
    requests = [Request(row, FreeGuide(WIDTH), LENGTH, Sampling(temperature), record=True) for row in rows]
    done = {each.request: each for each in engine.generate(requests)}
    answers = [(done[r].tokens, [d.probability for d in done[r].decisions]) for r in requests]
    return answers, engine.totals


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_copying_the_prompt_takes_fewer_steps_for_the_same_answers(temperature):
    plain, plain_totals = run(copier, None, prompts(4), temperature=temperature)
    drafted, totals = run(copier, LookupDrafter(), prompts(4), temperature=temperature)
    assert drafted == plain
    assert totals.steps < plain_totals.steps * 0.6
    assert 0 < totals.accepted_tokens <= totals.drafted_tokens


def test_earlier_answers_are_drafts_for_later_rows():
    def habit(context):
        return np.eye(WIDTH)[len(context) * 7 % WIDTH]

    _, totals = run(habit, LookupDrafter(), prompts(6), max_sequences=1)
    assert totals.steps < 3 * LENGTH


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_draft_model_that_agrees_is_always_accepted(temperature):
    small = Engine(ScriptedModel(noise), PagePool(99), Limits(512, 64))
    drafted, totals = run(noise, ModelDrafter(small), prompts(2), temperature=temperature)
    assert drafted == run(noise, None, prompts(2), temperature=temperature)[0]
    assert totals.accepted_tokens == totals.drafted_tokens > LENGTH
    assert small.totals.computed_tokens < 2 * totals.computed_tokens


def test_a_full_batch_is_never_drafted_for():
    assert run(copier, LookupDrafter(), prompts(13))[1].drafted_tokens == 0


def test_guesses_that_keep_failing_are_given_up():
    _, totals = run(noise, LookupDrafter(), prompts(40), max_sequences=4)
    assert 0 < totals.drafted_tokens < 0.02 * totals.computed_tokens
