"""Builds a model on a set of kernels, by whichever path its config has chosen."""

import torch

from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.models.adapter import Adapter
from batchgen.engine.models.config import DecoderConfig, ModelConfig, ModelSource
from batchgen.engine.models.decoder import Decoder
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.models.refusals import too_big
from batchgen.engine.models.weights import Weights
from batchgen.engine.resources import free_memory


def build_model(source: ModelSource, kernels: Kernels) -> BuiltModel:
    config = source.config
    check_size(config, kernels)
    weights = open_weights(source)
    with torch.inference_mode():
        if isinstance(config, DecoderConfig):
            return Decoder(config, weights, kernels)
        from batchgen.engine.models.bridge.model import BridgeModel
        from batchgen.engine.models.bridge.survey import BridgeConfig

        assert isinstance(config, BridgeConfig)
        return BridgeModel(config, source.folder, weights, kernels)


def open_weights(source: ModelSource) -> Weights:
    adapter = Adapter(source.adapter) if source.adapter else None
    return Weights(source.fetch_weights(), adapter)


def check_size(config: ModelConfig, kernels: Kernels, shards: int = 1) -> None:
    stored = torch.bfloat16 if config.stored_dtype == "bfloat16" else torch.float32
    bytes_each, free, place = kernels.bytes_per_weight(stored), free_memory(), "this machine"
    if kernels.device.type == "cuda":
        unused = torch.cuda.memory_reserved(kernels.device) - torch.cuda.memory_allocated(kernels.device)
        free = shards * (torch.cuda.mem_get_info(kernels.device)[0] + unused)
        place = "the GPU" if shards == 1 else f"this set of {shards} GPUs"
    if config.num_parameters * bytes_each > free:
        raise too_big(config.num_parameters, bytes_each, free, place)
