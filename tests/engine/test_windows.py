"""Pages behind a sliding window are freed, and no token that is still in sight is lost with them."""

import random

import numpy as np
import pytest

from batchgen.engine.balance import Balance, Division
from batchgen.engine.core import Engine
from batchgen.engine.pages import PAGE_SIZE, PagePool, pages_for
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Limits
from batchgen.engine.windows import pages_in_sight
from tests.engine import test_scheduler as scripted
from tests.support.guides import FreeGuide
from tests.support.scripted import ScriptedModel, overlapping


class Windowed(ScriptedModel):
    """A second layer has a window. Within it, every token must see what the first layer sees."""

    def __init__(self, script, window):
        super().__init__(script)
        self.window = window
        self.most_rows = 0

    def new_cache(self, num_pages, num_states=0, window_pages=0):
        return super().new_cache(num_pages), super().new_cache(window_pages or num_pages)

    def forward(self, batch, cache):
        hidden, own = super().forward(batch, cache[0]), batch.for_layer(self.window)
        self.store(own, cache[1])
        self.most_rows = max(self.most_rows, int(batch.owners[-1]) + 1)
        tables, positions = batch.page_tables.numpy(), batch.positions.numpy()
        owners, firsts, counts = np.unique(batch.owners.numpy(), return_index=True, return_counts=True)
        for owner, first, count in zip(owners, firsts, counts, strict=True):
            whole = cache[0][tables[owner]].ravel()[: positions[first] + count]
            seen = cache[1][tables[int(own.owners[first])]].ravel()[: len(whole)]
            start = max(0, positions[first] - self.window + 1)
            assert (seen[start:] == whole[start:]).all()
            assert (seen >= 0).all(), "a kernel may load what is behind the window, so it must not be NaN"
        return hidden


def fewest_twins(window, limits):
    return pages_in_sight(window) + pages_for(limits.max_batch_tokens) + 2


@pytest.mark.parametrize("seed", range(40))
def test_random_loads_give_each_request_its_own_answer_and_leak_nothing(seed):
    rng = random.Random(seed)
    stem = [rng.randrange(scripted.WIDTH) for _ in range(rng.choice([0, 60]))]
    prompts = [stem + each for each in scripted.branching_prompts(rng, rng.randint(1, 16))]
    prompts = sorted(prompts) if seed % 3 else prompts
    cases = [(prompt, [4] * rng.choice([0, 3, 20]), rng.randint(1, 30)) for prompt in prompts]
    limits = Limits(rng.choice([7, 32, 80]), rng.choice([1, 3, 64]), share_prefixes=rng.random() < 0.9)
    window, pool = rng.choice([3, 16, 17, 40]), PagePool(pages_for(190), rng.choice([None, 0, 4]))
    kind = rng.choice([Engine, overlapping])
    engine = kind(Windowed(scripted.script, window), pool, limits, scripted.random_speculator(rng))

    def divide():
        twins = fewest_twins(window, limits) + rng.choice([0, 4, 60])
        engine._divide_cache(Division(rng.choice([pool.num_pages, 30, 200]), twins), window)

    def sometimes_disturb():
        if rng.random() < 0.004:
            divide()
        elif kind is Engine and engine.scheduler.running and rng.random() < limits.max_batch_tokens / 1000:
            engine.scheduler.preempt()

    divide()
    requests = [Request(p, scripted.JumpyGuide(o), n) for p, o, n in cases]
    done = scripted.drain(engine, requests, sometimes_disturb)

    assert [list(each.tokens) for each in done] == [scripted.one_by_one(*case) for case in cases]
    engine.scheduler.abandon(engine.scheduler.schedule())
    pool = engine.scheduler.pool
    assert (pool.num_available, sorted(pool._spare)) == (pool.num_pages, list(range(pool.num_twins)))


def documents(count, length, shared=200):
    rng = random.Random(0)
    stem = [rng.randrange(99) for _ in range(shared)]
    return sorted([*stem, n, *(rng.randrange(99) for _ in range(length - 1))] for n in range(count))


def constant(context):
    return np.zeros(2)


def test_a_shared_prefix_is_computed_at_most_twice_however_few_the_twins():
    limits, prompts = Limits(32, 8), documents(12, 300)
    engine = Engine(Windowed(constant, 32), PagePool(200), limits)
    engine._divide_cache(Division(200, fewest_twins(32, limits) + pages_in_sight(32)), 32)

    scripted.drain(engine, [Request(prompt, FreeGuide(2), 1) for prompt in prompts])

    assert engine.totals.computed_tokens <= 2 * 200 + 12 * (300 + PAGE_SIZE)


@pytest.mark.parametrize(("share", "gain"), [(1 / 2, 1.4), (5 / 6, 2.5), (1, 4)])
def test_more_long_rows_fit_once_the_cache_has_been_divided(share, gain):
    def most_rows(balance):
        engine = Engine(model := Windowed(constant, 32), PagePool(160), Limits(512, 64))
        engine.balance = balance
        scripted.drain(engine, [Request(prompt, FreeGuide(2), 24) for prompt in documents(36, 480, 0)])
        pages, twins = map(len, engine.cache)
        assert (1 - share) * pages + share * twins <= 160
        return model.most_rows

    assert most_rows(Balance(160, 32, share)) >= gain * most_rows(None)


def test_rows_that_fit_the_window_leave_the_cache_as_it_is():
    engine = Engine(Windowed(constant, 160), PagePool(60), Limits(64, 64))
    engine.balance, cache = Balance(60, 160, 5 / 6), engine.cache
    scripted.drain(engine, [Request(prompt, FreeGuide(2), 24) for prompt in documents(24, 100, 0)])
    assert engine.scheduler.num_refusals and engine.cache is cache
