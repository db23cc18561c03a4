"""Puts batchgen's recurrent layers in place of transformers' own, which leak between packed rows."""

from typing import Any

import torch
from torch import Tensor, nn

from batchgen.engine.kernels.interface import DeltaRule, Kernels
from batchgen.engine.models.bridge.attention import STEP
from batchgen.engine.models.config import DeltaConfig
from batchgen.engine.models.delta import DeltaMixer, load_delta_mixer
from batchgen.engine.models.tensors import short_name
from batchgen.engine.models.weights import Weights

RECURRENCES = "batchgen_recurrences"


class RecurrentLayer(nn.Module):
    def __init__(self, mixer: DeltaMixer, number: int) -> None:
        super().__init__()
        self._mixer = mixer
        self._number = number

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        if RECURRENCES not in options:  # a rehearsal
            return torch.zeros_like(hidden_states)
        recurrence, spans = options[RECURRENCES][self._number], options[STEP].batch.spans
        return self._mixer.out(recurrence(self._mixer.inputs(hidden_states[0].contiguous()), spans))[None]


def replace_recurrent_layers(
    module: nn.Module, config: DeltaConfig | None, weights: Weights, kernels: Kernels
) -> list[DeltaRule]:
    if config is None:
        return []
    names = [name for name, _ in module.named_modules() if name.endswith(".linear_attn")]
    mixers = [load_delta_mixer(config, weights, short_name(name), kernels) for name in names]
    for number, (name, mixer) in enumerate(zip(names, mixers, strict=True)):
        module.set_submodule(name, RecurrentLayer(mixer, number))
    return [mixer.rule for mixer in mixers]
