"""A transformers model behind the engine's `Model` protocol."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.interface import (
    Kernels,
    PagedAttention,
    Recurrence,
    dtype_name,
    precision_to_expect,
)
from batchgen.engine.kernels.selfcheck import sample_batch
from batchgen.engine.models.bridge import attention, loading
from batchgen.engine.models.bridge.attention import IMPLEMENTATION, STEP, PagedStep, Rehearsal
from batchgen.engine.models.bridge.head import Finish, Head, ReachedHead, Tap
from batchgen.engine.models.bridge.recurrent import RECURRENCES, replace_recurrent_layers
from batchgen.engine.models.bridge.survey import BridgeConfig, contained
from batchgen.engine.models.refusals import unsupported
from batchgen.engine.models.weights import Weights

# The largest relative error that rounding may explain, between two ways to compute the same states.
TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.25, torch.float16: 0.25, torch.int16: 0.02}
PROBE_LENGTH, PROBE_CUT = 12, 7


@dataclass(frozen=True)
class BridgeCache:
    attention: list[PagedAttention]
    recurrences: list[Recurrence]


class BridgeModel:
    def __init__(self, config: BridgeConfig, folder: Path, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self.kernels_name = kernels.name
        self.precision = dtype_name(kernels.operands)
        attention.register()
        with contained(config.model_type):
            self._load(folder, weights)
            if not self._rules:
                self._check_against_own_attention()
        self.cache_bytes_per_token = sum(
            x.cache_bytes_per_token(kernels.cached) for x in self.attention_layers
        )
        self.state_bytes = sum(rule.state_bytes for rule in self._rules)

    def new_cache(self, num_pages: int, num_states: int = 0, window_pages: int = 0) -> BridgeCache:
        pages = {
            heads: self.kernels.attention(heads, window_pages if heads.window and window_pages else num_pages)
            for heads in self.attention_layers
        }
        recurrences = [self.kernels.recurrence(rule, num_states) for rule in self._rules]
        return BridgeCache([pages[heads] for heads in self._calls], recurrences)

    def forward(self, batch: Batch, cache: BridgeCache) -> Tensor:
        batch = batch.to(self.kernels.device)
        step = {STEP: PagedStep(batch, cache.attention)} | (
            {RECURRENCES: cache.recurrences} if self._rules else {}
        )
        return self._run(batch.tokens, batch.positions, **step)[batch.choosers].to(self.kernels.dtype)

    def head(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        return self._head(hidden, tokens).cpu()

    def logits(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        return self._head(hidden, tokens)

    def _run(self, tokens: Tensor, positions: Tensor, **options: Any) -> Tensor:
        """What the head would be given, [T, H]. Where the tap lets the pass go on, the logits."""
        inputs = {"input_ids": tokens[None].long(), "position_ids": positions[None].long()}
        # Listing the tokens keeps a model from assuming that only its last one matters.
        inputs["logits_to_keep"] = torch.arange(len(tokens), device=tokens.device)
        try:
            output: Tensor = self._module(**inputs, use_cache=False, **options).logits
        except ReachedHead as reached:
            output = reached.hidden
        return output[0]

    def _rehearse(self, device: torch.device, rehearsal: Rehearsal) -> Tensor:
        pair = torch.arange(2, device=device)
        return self._run(pair, pair, **{STEP: rehearsal})

    def _load(self, folder: Path, weights: Weights) -> None:
        kernels, adapter, cpu = self.kernels, weights.adapter, torch.device("cpu")
        # A bf16 checkpoint is read as it is, which spares a float32 copy of every matrix.
        # A quantized one is unpacked to bf16 for the same reason, unless the kernels keep float32.
        may_round = self.config.quantization is not None and kernels.bytes_per_weight(torch.float32) < 4
        narrow = kernels.dtype == torch.float32 and (
            may_round or weights.all_bfloat16(apart_from="linear_attn")
        )
        module = self._module = loading.load_module(
            self.config, folder, weights.tensors, torch.bfloat16 if narrow else kernels.dtype
        )
        self._rules = replace_recurrent_layers(module, self.config.delta, weights, kernels)

        head, tap = module.get_output_embeddings(), Tap(kernels.dtype)
        name = next(name for name, part in module.named_modules() if part is head)
        module.set_submodule(name, tap)
        weight, bias = (loading.merged(adapter, name, head, leaf) for leaf in ("weight", "bias"))
        matrix = kernels.output_head(weight)
        del head, weight

        called = loading.called_by(lambda: self._rehearse(cpu, Rehearsal()), module)
        dropped = loading.drop_other_modalities(module, called)
        if narrow:
            loading.widen_buffers(module, self.config)
        loading.move_to_kernels(module, called, kernels, adapter)
        if adapter:
            adapter.refuse_leftovers(apart_from=dropped)

        rehearsal = Rehearsal()

        def finish(logits: Tensor) -> Tensor:
            tap.logits = logits
            return self._rehearse(kernels.device, rehearsal)[0].float().cpu()

        bias = None if bias is None else bias.to(kernels.device, torch.float32)
        self._head = Head(matrix, bias, Finish.observe(finish, self.config.vocab_size))
        self._calls, tap.logits = rehearsal.calls, None
        self.attention_layers = list(set(self._calls))

    def _check_against_own_attention(self) -> None:
        """Some models mix tokens outside their attention function, or ignore the positions they are given.

        So a text is run in two chunks beside another, and compared with the model's own way.
        """
        device, generator = self.kernels.device, torch.Generator().manual_seed(0)
        text, other = torch.randint(self.config.vocab_size, (2, PROBE_LENGTH), generator=generator).int()
        self._module.set_attn_implementation("eager")
        expected = self._run(text.to(device), torch.arange(PROBE_LENGTH, device=device))[PROBE_CUT:].float()
        self._module.set_attn_implementation(IMPLEMENTATION)
        cache = self.new_cache(2)
        self.forward(_probe(other, text, 0, PROBE_CUT), cache)
        seen = self.forward(_probe(other, text, PROBE_CUT, PROBE_LENGTH), cache).float()
        errors = (seen - expected).norm(dim=1) / expected.norm(dim=1)
        # In 16 bits, rounding alone may send a token to another expert.
        precision = precision_to_expect(self.kernels)
        error = errors.max() if precision == torch.float32 else errors.median()
        if not error <= TOLERANCES[precision]:
            raise unsupported(self.config.model_type, "its results change when rows share a batch")


def _probe(other: Tensor, text: Tensor, start: int, stop: int) -> Batch:
    """The same stretch of two sequences, each on a page of its own. The second one's tokens choose."""
    batch = sample_batch([([0], start, stop), ([1], start, stop)])
    tokens = torch.cat([other[start:stop], text[start:stop]])
    return replace(batch, tokens=tokens, choosers=batch.owners.nonzero()[:, 0].int())
