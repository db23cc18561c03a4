"""Builds a model and an engine that suit this machine."""

import logging
from dataclasses import replace
from functools import partial

import torch

from batchgen.engine.balance import Balance
from batchgen.engine.core import Engine
from batchgen.engine.drafters import LookupDrafter, ModelDrafter
from batchgen.engine.gpu.device import choose_device, default_dtype, why_no_gpu
from batchgen.engine.gpu.sizing import gpu_room
from batchgen.engine.kernels.builds import WITH_BF16, WITH_INT8_DOT, WITH_INT16
from batchgen.engine.kernels.int8 import NativeInt8Kernels, ReferenceInt8Kernels
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.models.build import build_model, with_plain_weights
from batchgen.engine.models.config import ModelSource
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.pages import PAGE_SIZE, PagePool
from batchgen.engine.resources import core_limit, free_memory
from batchgen.engine.scheduler import Limits
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.engine.snapshots import states_within
from batchgen.engine.speculation import Drafter, Speculator
from batchgen.errors import JobError

log = logging.getLogger(__name__)

CACHE_SHARE_OF_FREE_MEMORY = 0.6  # the rest is for activations, DuckDB and other processes
STEP_COST = 24  # on a CPU, reading the weights once takes about as long as computing this many tokens
GPU_STEP_COST = 192  # the same from data sheets, as bf16 FLOP/s over bytes/s: 153 on an A100, 295 on an H100
_TORCH_THREADS = torch.get_num_threads()


def choose_kernels(settings: EngineSettings, precision: Precision) -> Kernels:
    quantize = precision.quantize is not None
    device = choose_device(settings, quantized=quantize)
    asked = None if precision.dtype == "auto" else getattr(torch, precision.dtype)
    if device.type != "cpu" or settings.kernels == "triton":
        return _gpu_kernels(settings, device, asked or default_dtype(device))
    build = settings.native_build()
    if asked == torch.float16:
        raise JobError(
            "`model.dtype: float16` is for GPUs. On a CPU use bfloat16 or float32, or leave it out."
        )
    fastest = torch.bfloat16 if build in WITH_BF16 else torch.int16 if build in WITH_INT16 else torch.float32
    dtype = asked or fastest
    if quantize and build not in WITH_INT8_DOT | WITH_INT16:
        log.warning(
            "These kernels have no 8-bit dot instruction, so `quantize: int8` gains little or no speed."
        )
    if build is not None:
        if quantize:
            return NativeInt8Kernels(build, dtype)
        return NativeKernels(build, dtype, allow_amx=settings.kernels != build)
    if settings.kernels == "auto":
        log.warning(
            "The native kernels are not built, so this run uses the much slower reference kernels. "
            "Install a C++ compiler and reinstall batchgen."
        )
    return (ReferenceInt8Kernels if quantize else ReferenceKernels)(dtype)


def _gpu_kernels(settings: EngineSettings, device: torch.device, dtype: torch.dtype) -> Kernels:
    """On a CPU, Triton's interpreter stands in for the GPU."""
    if settings.kernels == "reference" or device.type == "mps":
        return ReferenceKernels(dtype, device)
    if device.type == "cuda" and dtype == torch.float32:
        obstacle = "The Triton kernels are for bfloat16 and float16"
    else:
        try:
            from batchgen.engine.kernels.triton.kernels import TritonKernels
            from batchgen.engine.kernels.triton.launch import INTERPRETED
        except Exception as error:  # a Triton that is too old fails in ways of its own
            obstacle = f"Triton 3.6 or later cannot be loaded ({error})"
        else:
            if device.type == "cpu" and not INTERPRETED:
                reason = "`engine.device` is cpu. Remove one" if settings.device == "cpu" else why_no_gpu()
                raise JobError(
                    f"`engine.kernels: triton` needs an NVIDIA GPU, but {reason}. "
                    "To test those kernels on a CPU, very slowly, set TRITON_INTERPRET=1."
                )
            return TritonKernels(dtype, device)
    if settings.kernels == "triton":
        raise JobError(f"{obstacle}, so `engine.kernels: triton` cannot be used.")
    log.warning("%s, so this run uses the much slower reference kernels on the GPU.", obstacle)
    return ReferenceKernels(dtype, device)


def use_threads(settings: EngineSettings) -> None:
    """torch counts the machine's cores, of which a container may have only a few."""
    threads = settings.threads or min(_TORCH_THREADS, core_limit() or _TORCH_THREADS)
    torch.set_num_threads(max(1, threads // settings.tensor_parallel))


def load_model(source: ModelSource, settings: EngineSettings, precision: Precision) -> BuiltModel:
    kernels, build = choose_kernels(settings, precision), partial(_build, source, settings, precision)
    if kernels.kind != "triton":
        return build(kernels)
    from batchgen.engine.gpu.start import build_checked

    return build_checked(build, kernels, source.config.vocab_size)


def _build(
    source: ModelSource, settings: EngineSettings, precision: Precision, kernels: Kernels
) -> BuiltModel:
    if precision.dtype == "float32":
        source = with_plain_weights(source)
    size, device = settings.tensor_parallel, kernels.device
    if size == 1:
        return build_model(source, kernels)
    from batchgen.engine.models.sharded import ShardedModel

    if isinstance(kernels, NativeInt8Kernels):
        log.warning(
            "With `engine.tensor_parallel`, int8 does not smooth outliers, and so is less accurate, "
            "and its KV cache is not 8-bit."
        )
    gpus = torch.cuda.device_count() - device.index if device.type == "cuda" else 1
    if device.type != "cpu" and gpus < size:
        raise JobError(f"`engine.tensor_parallel` needs {size} GPUs from {device} on, and there are {gpus}.")
    if kernels.kind == "reference":  # also when Triton has failed its check
        settings = settings.model_copy(update={"kernels": "reference"})
    return ShardedModel(source, size, kernels, partial(_kernels_of_shard, settings, precision, device))


def _kernels_of_shard(
    settings: EngineSettings, precision: Precision, first: torch.device, rank: int
) -> Kernels:
    use_threads(settings)
    device = f"cuda:{first.index + rank}" if first.type == "cuda" else "cpu"
    return choose_kernels(settings.model_copy(update={"device": device}), precision)


def start_engine(
    model: BuiltModel, settings: EngineSettings, demand: Demand, draft_model: BuiltModel | None = None
) -> Engine:
    on_gpu = model.kernels.device.type != "cpu"
    settings = settings.for_gpu() if model.kernels.device.type == "cuda" else settings
    step_cost = GPU_STEP_COST if on_gpu else STEP_COST
    page_bytes = PAGE_SIZE * sum(each.cache_bytes_per_token for each in (model, draft_model) if each)
    if settings.kv_cache is not None and settings.kv_cache < page_bytes:
        raise JobError(f"`engine.kv_cache` holds less than one page of {page_bytes:,} bytes. Try 2GB.")
    if draft_model and model.state_bytes:
        raise JobError("`engine.speculate`: a hybrid model cannot take back a wrong guess. Remove it.")
    limits = Limits(settings.max_batch_tokens, settings.max_sequences, settings.share_prefixes)
    if on_gpu:
        trial = partial(_engine, model, step_cost=step_cost)
        wanted = demand.pages(settings) * page_bytes + 2 * limits.max_sequences * model.state_bytes
        captured = (model, draft_model) if settings.cuda_graphs else ()
        allowance, limits = gpu_room(model, limits, wanted, settings.kv_cache, trial, captured)
        if not demand.planned and settings.kv_cache is None:  # it lasts, and another model may come
            allowance //= 2
    else:
        allowance = settings.kv_cache or int(free_memory() * CACHE_SHARE_OF_FREE_MEMORY)
    if model.state_bytes:
        states = states_within(allowance, model.state_bytes, min(demand.requests, limits.max_sequences))
        limits, allowance = replace(limits, num_states=states), allowance - states * model.state_bytes
    num_pages = max(1, min(demand.pages(settings), allowance // page_bytes))
    start = partial(_engine, limits=limits, step_cost=step_cost, graphs=settings.cuda_graphs)
    speculator = None
    if settings.speculate != "off" and not model.state_bytes:
        drafter: Drafter = LookupDrafter()
        if draft_model:
            # Between steps its pages lie idle, for as many sequences as are ever drafted for.
            pool = PagePool(num_pages, max_idle=demand.idle_pages * step_cost // 4)
            drafter = ModelDrafter(start(draft_model, pool), draft_model.config.context_length)
        speculator = Speculator(drafter, step_cost, always=settings.speculate == "always")
    engine = start(model, PagePool(num_pages, demand.idle_pages), speculator=speculator)
    if not model.state_bytes:
        engine.balance = Balance.of(model.attention_layers, num_pages)
    return engine


def _engine(
    model: BuiltModel,
    pool: PagePool,
    limits: Limits,
    *,
    step_cost: int,
    graphs: bool = False,
    speculator: Speculator | None = None,
) -> Engine:
    if model.kernels.kind != "triton":
        return Engine(model, pool, limits, speculator)
    from batchgen.engine.gpu.start import triton_engine

    return triton_engine(model, pool, limits, speculator, step_cost, graphs=graphs)
