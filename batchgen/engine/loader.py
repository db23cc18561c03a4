"""Builds a model and an engine that suit this machine."""

import logging

import torch

from batchgen.engine.core import Engine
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
from batchgen.errors import JobError

log = logging.getLogger(__name__)

CACHE_SHARE_OF_FREE_MEMORY = 0.6  # the rest is for activations, DuckDB and other processes
_TORCH_THREADS = torch.get_num_threads()


def choose_kernels(settings: EngineSettings, precision: Precision) -> Kernels:
    build = settings.native_build()
    if precision == "auto":
        precision = "bfloat16" if build == "avx512_bf16" else "float32"
    dtype = getattr(torch, precision)
    if build is not None:
        return NativeKernels(build, dtype)
    if settings.kernels == "auto":
        log.warning(
            "The native kernels are not built, so this run uses the much slower reference kernels. "
            "Install a C++ compiler and reinstall batchgen."
        )
    return ReferenceKernels(dtype)


def use_threads(settings: EngineSettings) -> None:
    """torch counts the machine's cores, of which a container may have only a few."""
    torch.set_num_threads(settings.threads or min(_TORCH_THREADS, core_limit() or _TORCH_THREADS))


def load_model(source: ModelSource, settings: EngineSettings, precision: Precision) -> BuiltModel:
    return build_model(source, choose_kernels(settings, precision))


def start_engine(model: BuiltModel, settings: EngineSettings, demand: Demand) -> Engine:
    page_bytes = PAGE_SIZE * model.cache_bytes_per_token
    allowance = settings.kv_cache or int(free_memory() * CACHE_SHARE_OF_FREE_MEMORY)
    if settings.kv_cache is not None and settings.kv_cache < page_bytes:
        raise JobError(f"`engine.kv_cache` holds less than one page of {page_bytes:,} bytes. Try 2GB.")
    num_pages = max(1, min(demand.pages(settings), allowance // page_bytes))
    pool = PagePool(num_pages, demand.idle_pages)
    return Engine(
        model, pool, Limits(settings.max_batch_tokens, settings.max_sequences, settings.share_prefixes)
    )
