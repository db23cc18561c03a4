"""On the real model, a row's answer and confidence have the same bits however the row is computed."""

import csv
from itertools import count

import pytest

from batchgen.engine.scheduler import Scheduler
from tests.support.jobs import ROOT, obj

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real model")]

ENGINES = {
    "one at a time": {"max_sequences": 1, "speculate": "off"},
    "small steps on one thread": {"max_batch_tokens": 17, "threads": 1},
    "three threads": {"threads": 3},
    "no cache hits": {"share_prefixes": False},
    "speculating": {"speculate": "always"},
}
INT8_ENGINES = ("small steps on one thread", "speculating")  # fewer, since int8 takes longer to load


@pytest.mark.parametrize(
    "changes", [{}, {"quantize": "int8", "temperature": 0.8}], ids=["greedy", "int8 sampled"]
)
def test_batch_size_order_threads_cache_preemption_speculation_and_resume(
    project, smol, changes, monkeypatch
):
    with (ROOT / "jobs/data/tickets.csv").open() as file:
        texts = [row["text"] for row in csv.DictReader(file)][:6]
    project.job(
        model={"name": str(smol), "quantize": changes.get("quantize")},
        temperature=changes.get("temperature"),
        system="Quote the ticket's first words, and say which team should take it, as JSON.",
        schema=obj(words={"type": "string", "maxLength": 60}, team={"enum": ["billing", "delivery", "bug"]}),
        confidence=True,
    )

    def answers(rows, **engine):
        summary = project.job(engine=engine).rows(rows).run(None, fresh=True)
        return summary, {row.pop("text"): row | {"id": None} for row in project.table().to_pylist()}

    first, usual = answers(texts)
    assert first.ok + first.truncated == 6  # a row that ran past `maxLength` has no confidence in `words`
    assert len({row["_confidence"]["words"] or row["_confidence"]["team"] for row in usual.values()}) == 6
    for name in INT8_ENGINES if changes else ENGINES:
        summary, other = answers(texts, **ENGINES[name])
        assert other == usual, name
        assert name != "speculating" or summary.accepted_tokens
    assert answers(texts[::-2])[1] == {text: usual[text] for text in texts[::-2]}

    steps, schedule = count(), Scheduler.schedule

    def preempting(scheduler):
        if next(steps) in (2, 5):
            scheduler.preempt()
        return schedule(scheduler)

    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "schedule", preempting)
        summary, other = answers(texts)
    assert other == usual and next(steps) > 5

    project.job(state="resumed", engine={}).rows(texts[:2]).run(None)
    assert project.rows(texts).run(None).generated == 4
    assert {row.pop("text"): row | {"id": None} for row in project.table().to_pylist()} == usual
