"""The scheduler and the page pool, under a model whose every answer depends on its whole context."""

import random
import zlib

import numpy as np
import pytest

from batchgen.engine.core import Engine
from batchgen.engine.drafters import LookupDrafter, ModelDrafter
from batchgen.engine.pages import PAGE_SIZE, PagePool, pages_for
from batchgen.engine.request import Request, Sampling
from batchgen.engine.scheduler import Limits
from batchgen.engine.speculation import Speculator
from tests.support.guides import FreeGuide
from tests.support.scripted import ScriptedModel

WIDTH = 12


def script(context):
    assert -1 not in context, "a position was read before it was written"
    return np.random.default_rng(zlib.crc32(bytes(context))).normal(size=WIDTH)


class JumpyGuide(FreeGuide):
    """Token 1 forces a run of tokens, as a closing quote does in JSON."""

    def __init__(self, opening):
        super().__init__(WIDTH, end=0)
        self._pending = list(opening)

    def forced(self):
        pending, self._pending = self._pending, []
        return pending

    def accept(self, token):
        super().accept(token)
        self._pending = [5, 6, 7] if token == 1 else []


def one_by_one(prompt, opening, max_tokens):
    guide, tokens = JumpyGuide(opening), []
    while not guide.done and len(tokens := tokens + guide.forced()) < max_tokens:
        tokens.append(int(script([*prompt, *tokens]).astype(np.float32).argmax()))
        guide.accept(tokens[-1])
    return tokens[:max_tokens]


def branching_prompts(rng, count):
    prompts = [[rng.randrange(WIDTH) for _ in range(rng.randint(1, 70))]]
    while len(prompts) < count:
        other = rng.choice(prompts)
        tail = [rng.randrange(WIDTH) for _ in range(rng.choice([0, 1, 5, 30]))]
        prompts.append((other[: rng.randint(0, len(other))] + tail)[:100] or [3])
    return prompts


def random_speculator(rng):
    def often_right(context):
        return script(context) * (1 if sum(context) % 5 else -1)

    small = Engine(ScriptedModel(often_right), PagePool(rng.choice([6, 200])), Limits(64, 64))
    drafter = rng.choice([None, None, LookupDrafter(), ModelDrafter(small)])
    return drafter and Speculator(drafter, 24, always=rng.random() < 0.7)


def check_pages(engine):
    scheduler = engine.scheduler
    held = {page for sequence in scheduler.running for page in sequence.table}
    held |= {
        page for each in getattr(scheduler, "_pinned", {}).values() for page in way_to(each, scheduler.pool)
    }
    assert scheduler.pool.num_available == scheduler.pool.num_pages - len(held)


def way_to(page, pool):
    while page >= 0:
        yield page
        page = pool._before[page]


def drain(engine, requests, each_step=lambda: None):
    finished = {}
    for request in requests:
        engine.submit(request)
    while engine.busy:
        finished |= {completion.request: completion for completion in engine.step()}
        check_pages(engine)
        each_step()
    return [finished[request] for request in requests]


@pytest.mark.parametrize("seed", range(150))
def test_random_loads_give_each_request_its_own_answer_and_leak_no_page(seed):
    rng = random.Random(seed)
    prompts = branching_prompts(rng, rng.randint(1, 25))
    if rng.random() < 0.5:
        prompts.sort()
    cases = [(prompt, [4] * rng.choice([0, 3, 20]), rng.randint(1, 30)) for prompt in prompts]
    limits = Limits(rng.choice([1, 7, 32, 512]), rng.choice([1, 3, 64]), share_prefixes=rng.random() < 0.8)
    pool = PagePool(rng.choice([pages_for(130), 14, 400]), rng.choice([None, 0, 4]))
    model = ScriptedModel(script)
    engine = Engine(model, pool, limits, random_speculator(rng))

    def sometimes_preempt():
        if engine.scheduler.running and rng.random() < (0.1 if limits.max_batch_tokens > 7 else 0.002):
            engine.scheduler.preempt()

    done = drain(engine, [Request(p, JumpyGuide(o), n) for p, o, n in cases], sometimes_preempt)

    assert [list(each.tokens) for each in done] == [one_by_one(*case) for case in cases]
    assert pool.num_available == pool.num_pages
    assert max(model.batch_sizes, default=0) <= limits.max_batch_tokens
    assert sum(model.batch_sizes) == engine.totals.computed_tokens


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("max_batch_tokens", [9, 4096])
def test_sorted_prompts_cost_exactly_their_trie(seed, max_batch_tokens):
    prompts = sorted(
        {(*prompt, WIDTH - 1, 0, 0, 0, 0) for prompt in branching_prompts(random.Random(seed), 30)}
    )
    prompts = [a for a in prompts if not any(a != b and a == b[: len(a)] for b in prompts)]
    engine = Engine(ScriptedModel(script), PagePool(400, max_idle=16), Limits(max_batch_tokens, 64))

    drain(engine, [Request(prompt, FreeGuide(WIDTH), 1) for prompt in prompts])

    trie = {prompt[:length] for prompt in prompts for length in range(1, len(prompt) + 1)}
    assert engine.totals.computed_tokens == len(trie)


def test_running_out_of_pages_preempts_and_finishes():
    engine = Engine(ScriptedModel(script), PagePool(8), Limits(64, 8))
    requests = [Request([n + 1] * 10, FreeGuide(WIDTH), 60) for n in range(4)]
    assert [len(each.tokens) for each in drain(engine, requests)] == [60] * 4
    assert engine.scheduler.num_preemptions > 0


def test_a_request_larger_than_the_cache_fails_alone():
    engine = Engine(ScriptedModel(script), PagePool(2), Limits(64, 8))
    sizes = [(2 * PAGE_SIZE + 1, 1), (5, 3), (PAGE_SIZE, 40)]
    long, short, growing = drain(engine, [Request([1] * n, FreeGuide(WIDTH), more) for n, more in sizes])
    assert "33 tokens" in long.error and "holds 32" in growing.error
    assert short.error is None and len(short.tokens) == 3


def test_a_step_that_runs_out_of_memory_shrinks_the_batch(caplog):
    class Cramped(ScriptedModel):
        def forward(self, batch, cache):
            if len(batch.tokens) > 20:
                cache[:] = -1
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            return super().forward(batch, cache)

    prompts = branching_prompts(random.Random(1), 12)
    engine = Engine(Cramped(script), PagePool(100), Limits(512, 64))
    done = drain(engine, [Request(prompt, JumpyGuide([]), 8) for prompt in prompts])
    assert [list(each.tokens) for each in done] == [one_by_one(prompt, [], 8) for prompt in prompts]
    assert "ran out of memory" in caplog.text


def test_only_requests_that_have_not_begun_are_withdrawn():
    engine = Engine(ScriptedModel(script), PagePool(20), Limits(64, 2))
    running, preempted, unwanted, kept = requests = [Request([n], FreeGuide(WIDTH), 5) for n in range(4)]
    for request in requests:
        engine.submit(request)
    engine.step()
    engine.scheduler.preempt()
    assert engine.num_waiting == 3

    assert engine.withdraw({running, preempted, unwanted}) == [unwanted]

    assert engine.num_waiting == 2
    assert {done.request for done in engine.generate([])} == {running, preempted, kept}


def test_sampled_answers_depend_on_seed_sample_and_prompt_alone():
    def answers(limits, order, **sampling):
        prompts = branching_prompts(random.Random(3), 10)
        requests = [Request(p, FreeGuide(WIDTH), 12, Sampling(1.0, **sampling)) for p in prompts[::order]]
        done = drain(Engine(ScriptedModel(script), PagePool(99), limits), requests)
        return [list(each.tokens) for each in done][::order]

    usual = answers(Limits(512, 64), 1)
    assert answers(Limits(5, 2), -1) == usual
    assert answers(Limits(512, 64), 1, seed=1) != usual != answers(Limits(512, 64), 1, sample=1)


@pytest.mark.parametrize("width", [WIDTH, 1000], ids=["few tokens", "many"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_whose_logits_overflow_fails_alone(width, value):
    model = ScriptedModel(lambda context: np.full(width, value if context[0] == 7 else 0.0))
    requests = [Request([first], FreeGuide(width), 3) for first in (7, 8)]
    broken, sound = drain(Engine(model, PagePool(8), Limits(64, 8)), requests)
    assert "overflowed" in broken.error and sound.error is None and len(sound.tokens) == 3
