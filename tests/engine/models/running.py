"""Runs prompts through the engine and through transformers, and keeps the logits behind each token."""

import json
import random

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

NEW_TOKENS = 4


def branching_prompts(width=400):
    """They part inside pages, and the longest crosses several windows and attention chunks."""
    rng = random.Random(0)
    stem = [rng.randrange(3, width) for _ in range(140)]
    return [stem[:cut] + [rng.randrange(3, width) for _ in range(5)] for cut in (140, 135, 37, 37, 0)]


def load(folder, kernels="cpu", dtype="float32", quantize=None, **spec):
    source = find_model(ModelSpec(name=folder, **spec), folder).source
    return load_model(source, EngineSettings(kernels=kernels), Precision(dtype, quantize))


def edit_config(folder, file="config.json", without=(), **changes):
    config = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({key: config[key] for key in config if key not in without}))


class RecordingEngine(Engine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.logits = {}

    def _run(self, step):
        self._requests = [chunk.sequence.request for chunk in step.chunks if chunk.chooses]
        super()._run(step)

    def _compute(self, batch, choices):
        from batchgen.engine.sampler import choose_tokens

        hidden = self.model.forward(batch, self.cache)
        for request, logits in zip(self._requests, self.model.head(hidden, None), strict=True):
            self.logits.setdefault(request, []).append(logits)
        return choose_tokens(self.model.head, hidden, choices)


def run(model, prompts, *, crowded=True):
    """Each prompt's tokens and logits, and the engine. `crowded` shares, chunks and preempts."""
    engine = RecordingEngine(model, PagePool(48), Limits(43, 4) if crowded else Limits(512, 1, False))
    requests = [Request(prompt, FreeGuide(model.config.vocab_size), NEW_TOKENS) for prompt in prompts]
    for request in requests:
        engine.submit(request)
    tokens = {}
    while engine.busy:
        tokens |= {done.request: list(done.tokens) for done in engine.step()}
        if crowded and engine.scheduler.running and engine.totals.steps in (2, 6):
            engine.scheduler.preempt()
    return (
        [tokens[each] for each in requests],
        torch.stack([torch.stack(engine.logits[each]) for each in requests]),
        engine,
    )


def expected_logits(reference, prompts, continuations):
    """What transformers gives before each token of each continuation, a text at a time and with no cache."""
    with torch.inference_mode():
        texts = [
            torch.tensor([prompt + tokens[:-1]])
            for prompt, tokens in zip(prompts, continuations, strict=True)
        ]
        return torch.stack(
            [reference(input_ids=text, use_cache=False).logits[0, -NEW_TOKENS:] for text in texts]
        )


def assert_matches(model, reference, prompts=None, tolerance=2e-4):
    prompts = prompts or branching_prompts()
    tokens, logits, engine = run(model, prompts)
    expected = expected_logits(reference, prompts, tokens)
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
    assert tokens == expected.argmax(-1).tolist()
    return engine
