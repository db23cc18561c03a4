"""Snapshots of recurrent state: where they are taken, and what they save."""

import random

import numpy as np
import pytest
import torch

from batchgen.engine.core import Engine
from batchgen.engine.pages import PagePool, pages_for
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Limits
from tests.cluster.support import documents
from tests.engine import test_scheduler as scripted
from tests.engine.models import zoo
from tests.support.scripted import ScriptedModel, overlapping


class ScriptedHybrid(ScriptedModel):
    """A state is the list of tokens that led to it, and must agree with what the pages hold."""

    state_bytes = 1

    def new_cache(self, num_pages, num_states=0):
        return super().new_cache(num_pages), [None] * num_states

    def forward(self, batch, cache):
        (pages, states), tokens, contexts = cache, batch.tokens.tolist(), {}
        for first, end, source, target in batch.spans.tolist():
            before = states[source] if source >= 0 else []
            contexts |= {at: before + tokens[first : at + 1] for at in range(first, end)}
            states[target] = before + tokens[first:end]
        hidden = super().forward(batch, pages)
        for logits, at in zip(self._logits, batch.choosers.tolist(), strict=True):
            assert np.array_equal(logits, self.script(contexts[at]))
        return hidden


@pytest.mark.parametrize("seed", range(100))
def test_random_loads_give_each_request_its_own_answer(seed):
    rng = random.Random(seed)
    prompts = scripted.branching_prompts(rng, rng.randint(1, 25))
    prompts = sorted(prompts) if seed % 2 else prompts
    cases = [(prompt, [4] * rng.choice([0, 3, 20]), rng.randint(1, 30)) for prompt in prompts]
    limits = Limits(rng.choice([7, 32, 512]), rng.choice([1, 3, 64]), num_states=rng.choice([1, 2, 5, 80]))
    pool = PagePool(rng.choice([pages_for(130), 14, 400]))
    overlaps = seed % 4 > 1
    engine = (overlapping if overlaps else Engine)(ScriptedHybrid(scripted.script), pool, limits)
    requests, done = [Request(p, scripted.JumpyGuide(o), n) for p, o, n in cases], {}
    for request in requests:
        engine.submit(request)
    while engine.busy:
        done |= {each.request: list(each.tokens) for each in engine.step()}
        if (
            not overlaps
            and engine.scheduler.running
            and rng.random() < (0.1 if limits.max_batch_tokens > 7 else 0.002)
        ):
            engine.scheduler.preempt()
    assert [done[each] for each in requests] == [scripted.one_by_one(*case) for case in cases]
    engine.scheduler.abandon(engine.scheduler.schedule())
    assert pool.num_available == pool.num_pages


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("kv_cache", [None, "400KB"])
def test_questions_on_shared_documents_cost_about_what_attention_alone_does(project, tmp_path, kv_cache):
    torch.manual_seed(0)
    project.job(schema=None, choices=["yes", "no"], engine={"kv_cache": kv_cache}).rows(documents(30, 5))
    attention_only = project.run(None)
    hybrid = project.job(model=str(zoo.save(zoo.build(zoo.ZOO["qwen3.5-text"]), tmp_path / "hybrid"))).run(
        None
    )
    assert hybrid.ok == 150 and attention_only.computed_tokens < attention_only.prompt_tokens / 3
    assert hybrid.computed_tokens <= 1.15 * attention_only.computed_tokens
