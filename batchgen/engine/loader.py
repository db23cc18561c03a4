"""Builds a model and an engine that suit this machine."""

import logging

import torch

from batchgen.engine.core import Engine
from batchgen.engine.drafters import LookupDrafter, ModelDrafter
from batchgen.engine.kernels.builds import WITH_INT8_DOT
from batchgen.engine.kernels.int8 import NativeInt8Kernels, ReferenceInt8Kernels
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.models.build import build_model
from batchgen.engine.models.config import ModelSource
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.pages import PAGE_SIZE, PagePool
from batchgen.engine.resources import core_limit, free_memory
from batchgen.engine.scheduler import Limits
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.engine.speculation import Drafter, Speculator
from batchgen.errors import JobError

log = logging.getLogger(__name__)

CACHE_SHARE_OF_FREE_MEMORY = 0.6  # the rest is for activations, DuckDB and other processes
STEP_COST = 24  # on a CPU, reading the weights once takes about as long as computing this many tokens
_TORCH_THREADS = torch.get_num_threads()


def choose_kernels(settings: EngineSettings, precision: Precision) -> Kernels:
    build = settings.native_build()
    name, _, quantize = precision.partition(" ")
    if name == "auto":
        name = "bfloat16" if build == "avx512_bf16" else "float32"
    elif name == "float16":
        raise JobError(
            "`model.dtype: float16` is for GPUs. On a CPU use bfloat16 or float32, or leave it out."
        )
    dtype = getattr(torch, name)
    if quantize and build not in WITH_INT8_DOT:
        log.warning(
            "These kernels have no 8-bit dot instruction, so `quantize: int8` gains little or no speed."
        )
    if build is not None:
        return (NativeInt8Kernels if quantize else NativeKernels)(build, dtype)
    if settings.kernels == "auto":
        log.warning(
            "The native kernels are not built, so this run uses the much slower reference kernels. "
            "Install a C++ compiler and reinstall batchgen."
        )
    return (ReferenceInt8Kernels if quantize else ReferenceKernels)(dtype)


def use_threads(settings: EngineSettings) -> None:
    """torch counts the machine's cores, of which a container may have only a few."""
    torch.set_num_threads(settings.threads or min(_TORCH_THREADS, core_limit() or _TORCH_THREADS))


def load_model(source: ModelSource, settings: EngineSettings, precision: Precision) -> BuiltModel:
    return build_model(source, choose_kernels(settings, precision))


def start_engine(
    model: BuiltModel, settings: EngineSettings, demand: Demand, draft_model: BuiltModel | None = None
) -> Engine:
    page_bytes = PAGE_SIZE * sum(each.cache_bytes_per_token for each in (model, draft_model) if each)
    allowance = settings.kv_cache or int(free_memory() * CACHE_SHARE_OF_FREE_MEMORY)
    if settings.kv_cache is not None and settings.kv_cache < page_bytes:
        raise JobError(f"`engine.kv_cache` holds less than one page of {page_bytes:,} bytes. Try 2GB.")
    num_pages = max(1, min(demand.pages(settings), allowance // page_bytes))
    limits = Limits(settings.max_batch_tokens, settings.max_sequences, settings.share_prefixes)
    speculator = None
    if settings.speculate != "off":
        drafter: Drafter = LookupDrafter()
        if draft_model:
            # Between steps its pages lie idle, for as many sequences as are ever drafted for.
            pool = PagePool(num_pages, max_idle=demand.idle_pages * STEP_COST // 4)
            drafter = ModelDrafter(Engine(draft_model, pool, limits), draft_model.config.context_length)
        speculator = Speculator(drafter, STEP_COST, always=settings.speculate == "always")
    return Engine(model, PagePool(num_pages, demand.idle_pages), limits, speculator)
