"""Rows are admitted by what they are likely to need."""

import random

import numpy as np
import pytest

from batchgen.engine.admission import Lengths
from batchgen.engine.pages import PagePool, pages_for
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.scheduler import Limits, Scheduler
from batchgen.engine.sequence import Sequence

GUIDE = AnyToken(2)


class WhatFitsNow(Scheduler):
    def _need_to_come(self, *arguments):
        return 0


def run(kind, lengths, budget, num_pages):
    """The tokens that were computed again, over those that would have done, and the count of steps."""
    scheduler, ends = kind(PagePool(num_pages), Limits(512, 192)), {}
    for row, length in enumerate(lengths):
        scheduler.waiting.append(sequence := Sequence(Request([row] * 20, GUIDE, budget)))
        ends[sequence] = 20 + length
    computed = steps = 0
    while scheduler.waiting or scheduler.running:
        scheduler.complete(step := scheduler.schedule())
        computed, steps = computed + step.num_tokens, steps + 1
        for chunk in step.choosing:
            chunk.sequence.tokens.append(1)
            chunk.sequence.finished = chunk.stop + 1 == ends[chunk.sequence]
        scheduler.retire_finished()
    return computed / sum(end - 1 for end in ends.values()) - 1, steps


@pytest.mark.parametrize("seed", range(3))
def test_long_answers_in_a_small_cache_are_seldom_computed_again(seed):
    rng = random.Random(seed)
    budget, pages = rng.randint(120, 180), rng.randint(250, 350)
    lengths = [min(budget, rng.randint(budget // 2, 3 * budget)) for _ in range(400)]
    again, steps = run(Scheduler, lengths, budget, pages)
    again_before, steps_before = run(WhatFitsNow, lengths, budget, pages)
    assert again < 0.05 < again_before and steps < 1.25 * steps_before


def test_answers_so_long_that_one_begins_only_now_and_then_still_fill_the_cache():
    rows, length, pages = 48, 400, 100
    again, steps = run(Scheduler, [length] * rows, length, pages)
    if_each_were_reserved_whole = rows / (pages // pages_for(20 + length)) * length
    assert again < 0.05 and steps < 0.75 * if_each_were_reserved_whole


def test_a_generous_budget_holds_short_answers_back_only_at_the_start():
    rng = random.Random(0)
    lengths = [rng.randint(5, 30) for _ in range(1500)]
    assert run(Scheduler, lengths, 4000, 1000)[1] < run(WhatFitsNow, lengths, 4000, 1000)[1] + 3 * 30


def test_the_first_answers_to_finish_do_not_speak_for_those_that_go_on():
    lengths, short = Lengths(), Sequence(Request([0], GUIDE, 1000))
    short.tokens.extend([1] * 10)
    lengths.learn([short] * 30)
    survival = lengths.survival(np.full(69, 50), 1000)
    assert survival[9] > 0.99 and survival[50] == pytest.approx(0.7, abs=0.01)
