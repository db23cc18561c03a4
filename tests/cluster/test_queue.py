import random
from itertools import groupby
from types import SimpleNamespace

import pytest

from batchgen.answering.answerer import Prompt
from batchgen.cluster import queue as queue_module
from batchgen.cluster.queue import WorkQueue
from tests.cluster.support import documents

QUESTION = SimpleNamespace(
    max_tokens=16, spec=SimpleNamespace(thinking=0), preamble=SimpleNamespace(pictures=False)
)


def prompts(texts):
    return (Prompt(number.to_bytes(16), QUESTION, text) for number, text in enumerate(texts))


def queue_of(texts, workers):
    queue = WorkQueue(len(texts), workers)
    queue.add(prompts(sorted(texts)))
    queue.ended = True
    return queue


def answer(queue, unit):
    return [queue.finish(item.prompt.key).text for item in unit]


def passage(item):
    return item.prompt.text.partition(" Question")[0]


def drain(queue, turns, tokens=400):
    """Workers take and answer a unit each, in the repeating order of `turns`."""
    taken = {worker: [] for worker in turns}
    while not queue.done:
        for worker in turns:
            if unit := queue.take(worker, tokens):
                taken[worker].append(unit)
                answer(queue, unit)
    return taken


def test_units_hold_whole_groups_and_about_the_tokens_asked_for():
    units = drain(queue_of(documents(100, 5), 1), [0])[0]
    assert all(len(list(rows)) == 5 for unit in units for _, rows in groupby(unit, passage))
    assert all(200 <= sum(item.cost for item in unit) <= 900 for unit in units[:-1])


def test_a_document_longer_than_a_unit_stays_with_its_questions():
    units = drain(queue_of(documents(12, 4, words=2000), 1), [0])[0]
    assert len(units) > 2
    assert all(len(list(rows)) == 4 for unit in units for _, rows in groupby(unit, passage))


def test_each_worker_goes_on_where_it_left_off():
    for units in drain(queue_of(documents(200, 5), 4), [0, 1, 2, 3]).values():
        numbers = [int.from_bytes(item.prompt.key) for unit in units for item in unit]
        assert numbers[:200] == list(range(numbers[0], numbers[0] + 200))


def test_an_idle_worker_takes_the_far_end_of_anothers_range():
    queue = queue_of(documents(100, 5), 2)
    slow = queue.take(0, 400)
    numbers = []
    while unit := queue.take(1, 400):
        numbers += [int.from_bytes(item.prompt.key) for item in unit]
        answer(queue, unit)
    stolen = numbers[numbers.index(499) + 1 :]
    assert 100 < stolen[0] < 150 and stolen[0] % 5 == 0
    assert len(numbers) + len(slow) > 480


def test_a_huge_group_is_split():
    taken = drain(queue_of(documents(1, 2000), 4), [0, 1, 2, 3])
    assert all(400 < sum(map(len, units)) < 600 for units in taken.values())


def test_a_few_rows_do_not_leave_the_worker_that_holds_their_long_prefix():
    queue = queue_of(["a" * 40_000 + str(n) for n in range(10)] + ["b"], 1)
    held = [item for unit in iter(lambda: queue.take(0, 400), []) for item in unit]
    answer(queue, [held[0], held[-1]])
    assert queue.worth_recalling(0, 9, 1) == []


def test_a_slow_tail_is_split():
    queue = queue_of(documents(40, 5), 1)
    held = [item for unit in iter(lambda: queue.take(0, 400), []) for item in unit]
    keys = queue.worth_recalling(0, 150, 1)
    assert 80 <= len(keys) <= 120 and keys == [item.prompt.key for item in held[-len(keys) :]]
    queue.move(keys, 0, 1)
    assert [item.prompt.key for unit in iter(lambda: queue.take(1, 400), []) for item in unit] == keys
    assert queue.held(0) == 200 - len(keys)


@pytest.mark.parametrize(("answered", "moved"), [(2, range(1)), (16, range(4, 13))])
def test_a_lead_of_a_twelfth_is_evened_out_and_a_trifle_is_not(answered, moved):
    queue = queue_of([f"{n:03} is a row" for n in range(400)], 2)
    held = [[], []]
    for _ in range(200):
        for worker, items in enumerate(held):
            items += queue.take(worker, 1)
    answer(queue, held[1][:answered])
    assert len(queue.worth_recalling(0, 50, 1)) in moved


@pytest.mark.parametrize(
    ("limit", "value", "most"), [("WINDOW_ROWS", 400, 600), ("WINDOW_CHARACTERS", 8000, 600)]
)
def test_memory_holds_a_window_of_the_prompts(monkeypatch, limit, value, most):
    monkeypatch.setattr(queue_module, limit, value)
    queue, rest = WorkQueue(20_000, 4), prompts(f"row {n:016}" for n in range(20_000))
    peak = added = answered = 0
    while not (queue.done and queue.ended):
        for worker in range(4):
            while queue.hungry and (prompt := next(rest, None)):
                queue.add([prompt])
                added += 1
            queue.ended = queue.hungry
            answered += len(answer(queue, queue.take(worker, 100)))
            peak = max(peak, added - answered)
    assert answered == 20_000 and peak < most


@pytest.mark.parametrize("seed", range(30))
def test_whatever_happens_each_prompt_ends_once_and_only_poison_is_blamed(seed):
    rng = random.Random(seed)
    texts = list(set(documents(rng.randint(1, 40), rng.randint(1, 9), seed=seed)))
    poison = set(rng.sample(texts, min(len(texts), rng.randint(0, 3))))
    workers = rng.randint(1, 5)
    queue, held = queue_of(texts, workers), {worker: [] for worker in range(workers)}
    answered, blamed, accidents = [], [], 2
    for _ in range(100_000):
        if queue.done:
            break
        worker, other, dice = rng.randrange(workers), rng.randrange(workers), rng.random()
        crashes = False
        if dice < 0.3:
            held[worker] += queue.take(worker, rng.choice([50, 400]))
        elif dice < 0.34 and other != worker:
            keys = queue.worth_recalling(worker, len(held[worker]), other)
            held[worker] = [item for item in held[worker] if item.prompt.key not in keys]
            queue.move(keys, worker, other)
        elif dice < 0.345 and accidents:
            crashes, accidents = True, accidents - 1
        elif held[worker]:
            item = held[worker].pop(rng.randrange(len(held[worker])))
            crashes = item.prompt.text in poison
            answered += [] if crashes else answer(queue, [item])
        if crashes:
            held[worker] = []
            if culprit := queue.lose(worker):
                blamed += answer(queue, [culprit])
    assert sorted(blamed) == sorted(poison)
    assert sorted(answered + blamed) == sorted(texts)
