"""Finds the compiled kernels that this processor can run. Loads no torch."""

import ctypes
import importlib.util

# Each instruction set, narrowest first, with the library that serves it. On Arm, `baseline` is NEON.
LIBRARIES = {
    "baseline": "baseline",
    "neon_dot": "baseline",
    "avx2": "avx2",
    "avx2_vnni": "avx2",
    "avx512": "avx512",
    "avx512_vnni": "avx512",
    "avx512_bf16": "avx512_bf16",
    "avx512_zen": "avx512_bf16",  # the same on AMD, where bf16 matrices are faster to multiply as int16
}
WITH_BF16 = frozenset({"avx512_bf16", "avx512_zen"})
WITH_INT16 = frozenset({"avx2", "avx2_vnni", "avx512_vnni"})  # for attention too, between float32 tensors
WITH_INT8_DOT = WITH_BF16 | {"neon_dot", "avx2_vnni", "avx512_vnni"}
WITH_INT8_ATTENTION = WITH_INT8_DOT - {"neon_dot"}


def build_path(name: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._{LIBRARIES.get(name, name)}")
    return spec.origin if spec else None


def usable_builds() -> list[str]:
    """The instruction sets that are installed and that this processor can run, narrowest first."""
    probe = build_path("processor")
    if probe is None:
        return []
    try:
        has = ctypes.CDLL(probe).processor_has
    except (OSError, AttributeError):
        return []
    return [name for name in LIBRARIES if has(name.encode()) and build_path(name)]
