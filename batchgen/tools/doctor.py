"""Finds out what a job would run on here, and checks those kernels against the reference."""

import platform
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import torch

from batchgen.engine import loader
from batchgen.engine.gpu.device import free_on, why_no_gpu
from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.kernels.faults import AVOID_KERNELS, DeviceLost, raise_if_lost
from batchgen.engine.kernels.int8 import NativeInt8Kernels
from batchgen.engine.kernels.interface import Kernels, dtype_name
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import (
    ExpertShape,
    KernelCheck,
    check_kernels,
    typical_layers,
    typical_rule,
)
from batchgen.engine.settings import EngineSettings, Precision
from batchgen.version import __version__

_LIBRARIES = ("torch", "triton", "transformers", "llguidance", "duckdb", "pyarrow")
_VOCABULARY = 5000  # more than one of the sampler's blocks
_EXPERTS = ExpertShape(hidden=160, inner=96, biased=True)
_PACKED = 256, 128  # a 4-bit matrix's inputs and group


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]
    device: str
    hardware: str
    threads: int
    free_bytes: int
    kernels: str
    precision: str
    cpu_kernels: list[str]  # those that this processor can run
    notes: list[str]
    checks: list[KernelCheck]

    @property
    def ok(self) -> bool:
        return all(check.passed for check in self.checks)

    def as_dict(self) -> dict[str, Any]:
        checks = [
            {
                "name": check.name,
                "ok": check.passed,
                "error": check.error if check.error != torch.inf else None,  # JSON has no infinity
                "tolerance": check.tolerance,
                "seconds": round(check.seconds, 3),
                "problem": check.problem,
            }
            for check in self.checks
        ]
        return asdict(self) | {"ok": self.ok, "checks": checks}


def diagnose(settings: EngineSettings, precision: Precision) -> Diagnosis:
    loader.use_threads(settings)
    kernels = loader.choose_kernels(settings, precision)
    versions: dict[str, str | None] = {"batchgen": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        versions[name] = next((each.version for each in metadata.distributions(name=name)), None)
    found = Diagnosis(
        versions=versions,
        device=str(kernels.device),
        hardware=hardware(kernels.device),
        threads=torch.get_num_threads(),
        free_bytes=free_on(kernels.device),
        kernels=kernels.name,
        precision=dtype_name(kernels.operands),
        cpu_kernels=usable_builds(),
        notes=_notes(settings, kernels),
        checks=[],
    )
    try:
        for check in _checks(kernels):
            found.checks.append(check)
            if not check.passed and kernels.kind == "triton":
                raise_if_lost(kernels.device, check.name)
    except DeviceLost:
        found.notes.append(
            f"That failure left the GPU unusable, so no more was checked. Use {AVOID_KERNELS}."
        )
    return found


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        size = f"{card.total_memory / 1e9:.0f} GB"
        return f"{card.name}, sm_{card.major}{card.minor}, {size}, CUDA {torch.version.cuda}"
    return (
        "Apple GPU"
        if device.type == "mps"
        else torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    )


def _triton_checks(kernels: Kernels) -> Iterator[KernelCheck]:
    from batchgen.engine.gpu.check import check_graph, check_toolchain, check_triton
    from batchgen.engine.kernels.triton.kernels import TritonKernels

    assert isinstance(kernels, TritonKernels)
    yield (toolchain := check_toolchain(kernels))
    if toolchain.passed:  # else every check would fail for the same reason
        layers = typical_layers()
        kernels.packed.add(_PACKED)
        yield from check_triton(kernels, layers, [typical_rule()], [_EXPERTS], _VOCABULARY)
        yield check_graph(kernels, layers[0])


def _checks(kernels: Kernels) -> Iterable[KernelCheck]:
    if kernels.kind == "triton":
        return _triton_checks(kernels)
    if kernels.kind == "reference" and kernels.device.type == "cpu":
        return []
    if isinstance(kernels, NativeInt8Kernels):
        kernels = kernels.with_byte_cache()
    # The reference on a GPU is itself compared with the reference on the CPU.
    reference = (
        kernels.reference() if isinstance(kernels, NativeInt8Kernels) else ReferenceKernels(kernels.dtype)
    )
    return check_kernels(kernels, reference, typical_layers())


def _notes(settings: EngineSettings, kernels: Kernels) -> list[str]:
    notes = []
    if kernels.device.type == "cpu" and kernels.kind == "triton":
        notes.append("These kernels ran in Triton's interpreter, and the CUDA graph was imitated.")
    elif kernels.device.type == "cpu" and kernels.kind == "reference":
        notes.append("These are the reference kernels, so there is nothing to compare them with.")
    if settings.device == "auto" and kernels.device.type == "cpu" and not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            notes.append("`engine.device: mps` would use the Apple GPU, with the reference kernels.")
        else:
            notes.append(f"No NVIDIA GPU is in use: {why_no_gpu()} if this machine has one.")
    return notes
