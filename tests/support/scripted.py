"""A scripted model for the real engine. Its cache holds token ids, so a paging fault changes its answers."""

import numpy as np
import torch

from batchgen.engine.core import Engine
from batchgen.engine.gpu.engine import OverlappingEngine
from batchgen.engine.pages import PAGE_SIZE, PagePool
from batchgen.engine.sampler import choose_tokens
from batchgen.engine.scheduler import Limits


class ScriptedModel:
    """`script(context)` gives the logits after the tokens in `context`."""

    kernels_name = "scripted"
    precision = "exact"
    state_bytes = 0

    def __init__(self, script):
        self.script = script
        self.batch_sizes = []
        self._logits = []

    def new_cache(self, num_pages, num_states=0):
        return np.full((num_pages, PAGE_SIZE), -1)

    def store(self, batch, cache):
        positions = batch.positions.numpy()
        pages = batch.page_tables.numpy()[batch.owners.numpy(), positions // PAGE_SIZE]
        cache[pages, positions % PAGE_SIZE] = batch.tokens.numpy()
        for source, target, count in batch.copies.tolist():
            cache[target, :count] = cache[source, :count]

    def forward(self, batch, cache):
        positions, tables = batch.positions.numpy(), batch.page_tables.numpy()[batch.owners.numpy()]
        self.batch_sizes.append(len(positions))
        self.store(batch, cache)
        contexts = [cache[tables[t]].ravel()[: positions[t] + 1].tolist() for t in batch.choosers.tolist()]
        self._logits = [self.script(context) for context in contexts]
        return torch.arange(len(contexts))[:, None]

    def head(self, hidden, tokens):
        logits = torch.tensor(
            np.stack([self._logits[row] for row in hidden[:, 0].tolist()]), dtype=torch.float32
        )
        return logits if tokens is None else logits[:, tokens]


def overlapping(model, pool, limits, speculator=None):
    """The GPU's engine, which overlaps every step that it can."""

    def launch_for(cache):
        def launch(batch, choices):
            chosen = choose_tokens(model.head, model.forward(batch, cache), choices)
            return lambda: chosen

        return launch

    return OverlappingEngine(model, pool, limits, speculator, launch_for, step_cost=1)


class Replier:
    """An engine starter for `Options`, whose model writes `reply(prompt)` as far as the grammar lets it.

    `prompt` is the whole text, chat template included. `prompts` records each distinct one.
    """

    def __init__(self, reply, opener="<|im_start|>assistant\n"):
        self.reply = reply
        self.opener = opener
        self.prompts = {}
        self.starts = 0

    def __call__(self, model, precision, settings, demand):
        self.starts += 1
        vocabulary, width = model.vocabulary, model.config.vocab_size
        pieces = [vocabulary.decode([t]) if vocabulary.is_ordinary(t) else b"" for t in range(width)]

        def script(context):
            text = vocabulary.decode(context).replace(b"\xff", b"")
            before, opener, written = text.rpartition(self.opener.encode())
            prompt = (before + opener).decode(errors="replace")
            self.prompts[prompt] = None
            wanted = self.reply(prompt).encode()
            rest = wanted[len(written) :] if wanted.startswith(written) else b""
            logits = np.array([20.0 * len(piece) if rest.startswith(piece) else 0.0 for piece in pieces])
            logits[model.end_tokens] = 0 if rest else 20
            return logits

        limits = Limits(settings.max_batch_tokens, settings.max_sequences, settings.share_prefixes)
        return Engine(ScriptedModel(script), PagePool(demand.pages(settings)), limits)


def last_user_turn(prompt):
    return prompt.rpartition("<|im_start|>user\n")[2].rpartition("<|im_end|>")[0]
