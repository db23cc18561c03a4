"""The engine against transformers, on SmolLM2-135M-Instruct in float32."""

import pytest
import torch

from batchgen.engine.core import Engine
from batchgen.engine.loader import load_model
from batchgen.engine.pages import PagePool
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Limits
from batchgen.engine.settings import EngineSettings, Precision
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import find_model
from tests.support.guides import FreeGuide

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real model")]

NEW_TOKENS = 8
PASSAGE = (
    "The lighthouse on Skerry Point was built in 1871 from granite brought by barge. It is 31 metres tall."
)
QUESTIONS = [
    f"{PASSAGE} When was it built?",
    f"{PASSAGE} When was it finished, and from what?",
    f"{PASSAGE} How tall is it?",
    "Name three rivers.",
]


@pytest.fixture(scope="module")
def oracle(smol):
    """Each prompt's tokens, its greedy continuation, and the logits that chose it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol)
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    cases = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        tokens, logits = list(prompt), []
        with torch.inference_mode():
            for _ in range(NEW_TOKENS):
                logits.append(model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits[0, -1])
                tokens.append(int(logits[-1].argmax()))
        cases.append((prompt, tokens[len(prompt) :], torch.stack(logits)))
    return cases


def load(smol, kernels):
    source = find_model(ModelSpec(name=smol), smol).source
    return load_model(source, EngineSettings(kernels=kernels), Precision("float32"))


@pytest.fixture(scope="module")
def native(smol):
    return load(smol, "cpu")


def request(prompt):
    return Request(prompt, FreeGuide(49152), NEW_TOKENS)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logits_match_transformers(smol, native, oracle, kernels, monkeypatch):
    model, seen = native if kernels == "cpu" else load(smol, kernels), []
    head = model.head
    monkeypatch.setattr(model, "head", lambda hidden, tokens: seen.append(head(hidden, tokens)) or seen[-1])
    prompt, _, expected = oracle[0]
    list(Engine(model, PagePool(16), Limits(512, 8)).generate([request(prompt)]))
    torch.testing.assert_close(torch.cat(seen), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("switched_on", ["", "paging", "chunking", "sharing", "preemption", "all"])
def test_greedy_tokens_match_transformers(native, oracle, switched_on):
    def on(feature):
        return switched_on in (feature, "all")

    # Without paging, one sequence at a time lies in consecutive pages of a cache of its own.
    groups = [oracle] if on("paging") or on("sharing") else [[case] for case in oracle[::3]]
    for cases in groups:
        engine = Engine(native, PagePool(40), Limits(29 if on("chunking") else 512, 8, on("sharing")))
        requests, answers = [request(prompt) for prompt, _, _ in cases], {}
        for each in requests:
            engine.submit(each)
        while engine.busy:
            answers |= {done.request: list(done.tokens) for done in engine.step()}
            if on("preemption") and engine.scheduler.running and engine.totals.steps in (3, 6):
                engine.scheduler.preempt()
        assert [answers[each] for each in requests] == [tokens for _, tokens, _ in cases]
        assert (engine.scheduler.num_preemptions > 0) == on("preemption")
        if not on("preemption"):
            alone = sum(len(prompt) + NEW_TOKENS - 1 for prompt, _, _ in cases)
            assert (engine.totals.computed_tokens < alone) == on("sharing")
