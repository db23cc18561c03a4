"""Builds a model on a set of kernels, by whichever path its config has chosen."""

from dataclasses import replace
from functools import partial

import torch

from batchgen.engine.kernels.int8 import NativeInt8Kernels
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.kernels.packed import keeps_packed
from batchgen.engine.models.adapter import Adapter
from batchgen.engine.models.config import DecoderConfig, ModelSource
from batchgen.engine.models.decoder import Decoder
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.models.packed_size import packed_size
from batchgen.engine.models.refusals import Need, too_big
from batchgen.engine.models.smoothing import build_smoothed
from batchgen.engine.models.weights import Weights, open_tensors
from batchgen.engine.resources import free_memory


def build_model(source: ModelSource, kernels: Kernels) -> BuiltModel:
    check_size(source, kernels)
    if isinstance(kernels, NativeInt8Kernels):
        return build_smoothed(partial(_assemble, source), kernels)
    return _assemble(source, kernels)


def with_plain_weights(source: ModelSource) -> ModelSource:
    """4-bit matrices too are unpacked, so that their products do not round the activations."""
    if (quantization := source.config.quantization) is None:
        return source
    config = replace(source.config, quantization=replace(quantization, may_stay_packed=False))
    return replace(source, config=config)


def _assemble(source: ModelSource, kernels: Kernels) -> BuiltModel:
    config, weights = source.config, open_weights(source)
    with torch.inference_mode():
        if isinstance(config, DecoderConfig):
            return Decoder(config, weights, kernels)
        from batchgen.engine.models.bridge.model import BridgeModel
        from batchgen.engine.models.bridge.survey import BridgeConfig

        assert isinstance(config, BridgeConfig)
        return BridgeModel(config, source.folder, weights, kernels)


def open_weights(source: ModelSource) -> Weights:
    adapter = Adapter(source.adapter) if source.adapter else None
    return Weights(open_tensors(source.fetch_weights(), source.config.quantization), adapter)


def check_size(source: ModelSource, kernels: Kernels, shards: int = 1) -> None:
    config, on_gpu = source.config, kernels.device.type == "cuda"
    quantization, fused = config.quantization, isinstance(config, DecoderConfig)
    # Merged and unpacked weights are float32.
    unpacked = quantization is not None and not quantization.by_transformers
    narrow = config.stored_dtype == "bfloat16" and not source.adapter and not unpacked
    fewest = 2 if on_gpu or (quantization and not fused) else 1  # transformers holds it all unpacked at first
    bytes_each = max(fewest, kernels.bytes_per_weight(torch.bfloat16 if narrow else torch.float32))
    need = Need(config.num_parameters, bytes_each)
    if isinstance(config, DecoderConfig) and quantization:
        if quantization.may_stay_packed and keeps_packed(kernels) and not source.adapter:
            need = Need(config.num_parameters, bytes_each, *packed_size(config, quantization, shards))
        if quantization.method == "gguf" and not on_gpu:  # elsewhere the embedding is a view of its file
            need = replace(need, besides=quantization.header["tensors"]["embed_tokens.weight"]["bytes"])
    room = {}
    if not on_gpu or not fused:  # transformers loads into the host's memory
        room["this machine"] = free_memory()
    if on_gpu:
        unused = torch.cuda.memory_reserved(kernels.device) - torch.cuda.memory_allocated(kernels.device)
        place = "the GPU" if shards == 1 else f"this set of {shards} GPUs"
        room[place] = shards * (torch.cuda.mem_get_info(kernels.device)[0] + unused)
    for place, free in room.items():
        if need.total > free:
            raise too_big(config, need, free, place, fewest=fewest, shardable=on_gpu and fused)
