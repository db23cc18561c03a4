"""Finds the compiled kernels that this processor can run. Loads no torch."""

import ctypes
import importlib.util

# Narrowest first. `processor_level` in csrc/processor.cpp is an index into this.
BUILDS = ("baseline", "avx2", "avx512", "avx512_bf16")


def build_path(name: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    return spec.origin if spec else None


def usable_builds() -> list[str]:
    """The installed builds that this processor can run, narrowest first."""
    probe = build_path("processor")
    if probe is None:
        return []
    try:
        level = ctypes.CDLL(probe).processor_level()
    except OSError:
        return []
    return [name for name in BUILDS[: level + 1] if build_path(name)]
