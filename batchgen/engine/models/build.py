"""Builds a model on a set of kernels."""

import torch

from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.models.config import DecoderConfig, ModelSource
from batchgen.engine.models.decoder import Decoder
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.models.weights import Weights
from batchgen.errors import JobError


def build_model(source: ModelSource, kernels: Kernels) -> BuiltModel:
    assert isinstance(source.config, DecoderConfig)
    if source.adapter:
        raise JobError("`model.adapter` is not supported in this version of batchgen. Remove it.")
    with torch.inference_mode():
        return Decoder(source.config, Weights(source.fetch_weights()), kernels)
