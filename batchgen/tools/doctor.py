"""Finds out what a job would run on here, and checks those kernels against the reference."""

import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import torch

from batchgen.engine import loader
from batchgen.engine.gpu.device import free_on, why_no_gpu
from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.kernels.int8 import NativeInt8Kernels
from batchgen.engine.kernels.interface import Kernels, dtype_name
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.kernels.selfcheck import KernelCheck, check_kernels, typical_layers
from batchgen.engine.settings import EngineSettings, Precision
from batchgen.version import __version__

_LIBRARIES = ("torch", "triton", "transformers", "llguidance", "duckdb", "pyarrow")
_VOCABULARY = 5000  # more than one of the sampler's blocks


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
    return Diagnosis(
        versions=versions,
        device=str(kernels.device),
        hardware=hardware(kernels.device),
        threads=torch.get_num_threads(),
        free_bytes=free_on(kernels.device),
        kernels=kernels.name,
        precision=dtype_name(kernels.operands),
        cpu_kernels=usable_builds(),
        notes=_notes(settings, kernels),
        checks=_checks(kernels),
    )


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


def _checks(kernels: Kernels) -> list[KernelCheck]:
    layers = typical_layers()
    if kernels.kind == "triton":
        from batchgen.engine.gpu.check import check_graph, check_triton
        from batchgen.engine.kernels.triton.kernels import TritonKernels

        assert isinstance(kernels, TritonKernels)
        return [*check_triton(kernels, layers, _VOCABULARY), check_graph(kernels, layers[0])]
    if kernels.kind == "reference" and kernels.device.type == "cpu":
        return []
    # The reference on a GPU is itself compared with the reference on the CPU.
    reference = (
        kernels.reference() if isinstance(kernels, NativeInt8Kernels) else ReferenceKernels(kernels.dtype)
    )
    return list(check_kernels(kernels, reference, layers))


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
