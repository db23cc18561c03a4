"""Decides how much of a GPU's memory the cache may take."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from batchgen.engine.core import Engine
from batchgen.engine.gpu.device import free_on
from batchgen.engine.gpu.graphs import GraphBudget
from batchgen.engine.models.decoder import Decoder
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.pages import PAGE_SIZE, PagePool, pages_for
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.scheduler import Limits
from batchgen.engine.snapshots import states_within
from batchgen.errors import JobError

TRIAL_SEQUENCES = 256
USABLE_SHARE = 0.92  # of free memory. The rest is for loaded code and fragmentation
STEP_MARGIN = 2  # a step with shared prefixes has up to three times the trial's partial results


def gpu_room(
    model: BuiltModel,
    limits: Limits,
    wanted: int,
    allowed: int | None,
    start: Callable[[PagePool, Limits], Engine],
    captured: Iterable[BuiltModel | None] = (),
) -> tuple[int, Limits]:
    """The bytes that the cache may have, and `limits`, lowered if the largest step does not fit.

    `wanted` is what the job could use, and `allowed` is its `engine.kv_cache`. Room is left for the graphs
    of the `captured` models.
    """
    device = model.kernels.device
    free = free_on(device)
    if allowed is not None and min(wanted, allowed) > free:
        raise JobError(
            f"`engine.kv_cache` is {allowed / 1e9:.1f} GB, but the GPU has {free / 1e9:.1f} GB free beside "
            "the weights. Lower it, or leave it out."
        )
    if allowed is not None or wanted < free // 8:
        return allowed or wanted, limits

    count = min(limits.max_sequences, limits.max_batch_tokens, TRIAL_SEQUENCES)
    length = min(-(-limits.max_batch_tokens // count), model.config.context_length - 1)
    affordable = free // 2 // (PAGE_SIZE * model.cache_bytes_per_token)
    pool = PagePool(max(1, min(count * (pages_for(length) + 1), affordable)))
    trial = replace(limits, max_sequences=2 * count, share_prefixes=False)  # a step may take only half
    trial = replace(trial, num_states=states_within(free // 4, model.state_bytes, count))
    step_bytes, reached = _trial(start(pool, trial), device, [[0] * length] * count, model.config.vocab_size)
    if reached.max_batch_tokens < limits.max_batch_tokens:
        size = reached.max_batch_tokens
        limits = replace(limits, max_batch_tokens=size, max_sequences=min(limits.max_sequences, size))
    # Where steps would leave too little for the cache, it is they that give way, by running out of memory.
    usable = int(free_on(device) * USABLE_SHARE)
    graphs = sum(budget.total for each in captured if each and (budget := graph_budget(each, limits)))
    return max(usable - graphs - STEP_MARGIN * step_bytes, usable // 4), limits


def graph_budget(model: BuiltModel, limits: Limits) -> GraphBudget | None:
    """None if its pass cannot be captured: transformers and pictures need the host, and shards use pipes."""
    kernels = model.kernels
    if kernels.kind != "triton" or not isinstance(model, Decoder) or model.config.vision:
        return None
    from batchgen.engine.kernels.triton.kernels import TritonKernels

    assert isinstance(kernels, TritonKernels)
    return GraphBudget.of(model.config, kernels.dtype, limits, kernels.wanted_tiles)


def _trial(engine: Engine, device: torch.device, prompts: list[list[int]], width: int) -> tuple[int, Limits]:
    requests = [Request(prompt, AnyToken(width), max_tokens=1) for prompt in prompts]
    return peak_bytes(device, lambda: list(engine.generate(requests))), engine.scheduler.limits


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """What torch takes from the device for `work`, beyond what it holds already."""
    if device.type == "mps":  # it keeps no peak, but neither does it hand memory back unasked
        before = torch.mps.driver_allocated_memory()
        work()
        return max(0, torch.mps.driver_allocated_memory() - before)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    work()
    return torch.cuda.max_memory_reserved(device) - before
