"""Starts a model on the Triton kernels only once they have proved themselves on this device."""

import logging
from collections.abc import Callable
from functools import partial

from batchgen.engine.core import Engine
from batchgen.engine.gpu.check import check_graph, check_triton
from batchgen.engine.gpu.device import free_on
from batchgen.engine.gpu.engine import OverlappingEngine
from batchgen.engine.gpu.launcher import WITHOUT_GRAPHS, DeviceModel, Launcher
from batchgen.engine.kernels.interface import Kernels
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import run_check
from batchgen.engine.kernels.triton.kernels import TritonKernels
from batchgen.engine.models.decoder import Decoder
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.pages import PagePool
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.scheduler import Limits
from batchgen.engine.speculation import Speculator

log = logging.getLogger(__name__)


def build_checked(build: Callable[[Kernels], BuiltModel], kernels: Kernels, vocab_size: int) -> BuiltModel:
    """The model on `kernels`, or with a warning on the reference kernels of the same device."""
    assert isinstance(kernels, TritonKernels)
    model = None
    try:
        model = build(kernels)
        model.new_cache(1)  # which tells the kernels the model's kinds of attention
    except Exception:
        # Some models run as they are built. If the kernels are sound, the error is the model's own.
        if not kernels.layers or not (problem := _first_problem(kernels, vocab_size)):
            raise
    else:
        first_step = run_check("a first step", 0, partial(_try, model))
        problem = _first_problem(kernels, vocab_size) or first_step.problem
        if not problem:
            return model
    log.warning(
        "The Triton kernels failed their self-check (%s), so this run uses the much slower reference kernels "
        "on %s. `engine.kernels: reference` skips the attempt.",
        problem,
        kernels.device,
    )
    del model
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
    if not isinstance(kernels, TritonKernels) or not isinstance(model, DeviceModel):
        return Engine(model, pool, limits, speculator)
    rows = limits.max_sequences if graphs and _can_capture(model, kernels) else None
    return OverlappingEngine(
        model, pool, limits, speculator, partial(Launcher, model, kernels, graph_rows=rows), step_cost
    )


def _first_problem(kernels: TritonKernels, vocab_size: int) -> str | None:
    checks = check_triton(kernels, kernels.layers.values(), vocab_size)
    return next((check.problem for check in checks if not check.passed), None)


def _can_capture(model: BuiltModel, kernels: TritonKernels) -> bool:
    if not isinstance(model, Decoder) or model.state_bytes:  # those read tensors on the host
        return False
    check = check_graph(kernels, next(iter(kernels.layers.values())))
    if not check.passed:
        log.warning(WITHOUT_GRAPHS, check.problem)
    return check.passed


def _try(model: BuiltModel) -> float:
    """Compiles the model's own variants of the kernels, and shows them its widths."""
    engine = triton_engine(model, PagePool(2), Limits(16, 1), None, 1, graphs=False)
    list(engine.generate([Request([0, 1], AnyToken(model.config.vocab_size), max_tokens=1)]))
    return 0.0
