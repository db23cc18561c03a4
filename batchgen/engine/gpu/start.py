"""Starts a model on the Triton kernels only once they have proved themselves on this device."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from batchgen.engine.core import Engine
from batchgen.engine.gpu.check import check_graph, check_toolchain, check_triton
from batchgen.engine.gpu.device import free_on
from batchgen.engine.gpu.engine import OverlappingEngine
from batchgen.engine.gpu.launcher import WITHOUT_GRAPHS, DeviceModel, Launcher
from batchgen.engine.gpu.sizing import graph_budget
from batchgen.engine.kernels.faults import AVOID_GRAPHS, AVOID_KERNELS, DeviceLost, raise_if_lost
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import KernelCheck, run_check
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.models.sharded import ShardedModel
from batchgen.engine.pages import PagePool
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.scheduler import Limits
from batchgen.engine.speculation import Speculator

log = logging.getLogger(__name__)


def build_checked(build: Callable[[Kernels], BuiltModel], kernels: Kernels, vocab_size: int) -> BuiltModel:
    """The model on `kernels`, or with a warning on the reference kernels of the same device.

    A failure that has cost the process its GPU leaves nothing to fall back on, and is raised.
    """
    assert isinstance(kernels, TritonKernels)
    built = _first_problem(kernels, [check_toolchain(kernels)]) or _build_and_check(
        build, kernels, vocab_size
    )
    if not isinstance(built, str):
        return built
    log.warning(
        "The Triton kernels failed their self-check (%s), so this run uses the much slower reference kernels "
        "on %s. `engine.kernels: reference` skips the attempt.",
        built,
        kernels.device,
    )
    free_on(kernels.device)
    return build(ReferenceKernels(kernels.dtype, kernels.device))


def triton_engine(
    model: BuiltModel,
    pool: PagePool,
    limits: Limits,
    speculator: Speculator | None,
    step_cost: int,
    *,
    graphs: bool,
) -> Engine:
    kernels = model.kernels
    if not isinstance(kernels, TritonKernels):
        return Engine(model, pool, limits, speculator)
    budget = graph_budget(model, limits) if graphs else None
    if budget:
        check = check_graph(kernels, next(iter(kernels.layers.values())))
        if problem := _first_problem(kernels, [check], AVOID_GRAPHS):
            log.warning(WITHOUT_GRAPHS, problem)
            budget = None
    launcher = partial(
        Launcher, cast(DeviceModel, model), kernels, graph_rows=limits.max_sequences, budget=budget
    )
    return OverlappingEngine(model, pool, limits, speculator, launcher, step_cost)


def _build_and_check(
    build: Callable[[Kernels], BuiltModel], kernels: TritonKernels, vocab_size: int
) -> BuiltModel | str:
    """The model, or what is wrong with the kernels."""

    def problem_at_its_shapes() -> str | None:
        shapes = kernels.layers.values(), kernels.rules.values(), kernels.mixtures
        return _first_problem(kernels, check_triton(kernels, *shapes, vocab_size))

    try:
        model = build(kernels)
        model.new_cache(1)  # which tells the kernels the model's kinds of layers
    except DeviceLost:
        raise
    except Exception:
        # Some models run as they are built. If the kernels are sound, the error is the model's own.
        if kernels.layers or kernels.mixtures:
            raise_if_lost(kernels.device, "the model's first pass")
            if problem := problem_at_its_shapes():
                return problem
        raise
    first_step = _first_problem(kernels, [run_check("a first step", 0, partial(_try, model))])
    if problem := problem_at_its_shapes():
        return problem
    if isinstance(model, ShardedModel):
        model.followers.raise_problem()  # a lost shard is no reason to give up sound kernels
    return first_step or model


def _first_problem(
    kernels: TritonKernels, checks: Iterable[KernelCheck], remedy: str = AVOID_KERNELS
) -> str | None:
    for check in checks:
        if not check.passed:
            raise_if_lost(kernels.device, f"the self-check of {check.name}", remedy)
            return check.problem
    return None


def _try(model: BuiltModel) -> float:
    """Compiles the model's own variants of the kernels, and shows them its widths."""
    engine = triton_engine(model, PagePool(2), Limits(16, 1, num_states=1), None, 1, graphs=False)
    list(engine.generate([Request([0, 1], AnyToken(model.config.vocab_size), max_tokens=1)]))
    return 0.0
