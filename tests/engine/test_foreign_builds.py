"""The kernel tests again: on the Arm build under emulation, and under AddressSanitizer."""

import json
import os
import platform
import subprocess
import sys

import pytest

from batchgen.engine.kernels.builds import usable_builds
from tests.support.jobs import ROOT, require_tool

pytestmark = pytest.mark.slow

FLAGS = ["-std=c++17", "-w", "-fopenmp", "-ffp-contract=off", "-rdynamic", "-Ibatchgen/engine/kernels/csrc"]


def compiled(folder, compiler, *flags):
    program = str(folder / "kernels")
    subprocess.run(
        [compiler, *FLAGS, *flags, "tests/support/foreign.cpp", "-o", program, "-ldl"], cwd=ROOT, check=True
    )
    return program


def run_kernel_tests(commands, selection=""):
    files = ["tests/engine/test_kernels.py", "tests/engine/test_matrices.py", "tests/engine/test_int4.py"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "tests.support.foreign", "-k", selection, *files],
        cwd=ROOT,
        env=os.environ
        | {
            "FOREIGN_KERNELS": json.dumps(commands),
            "OMP_WAIT_POLICY": "passive",
            "ASAN_OPTIONS": "detect_leaks=0",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


SANITIZED = {
    "-mavx2 -mfma": ["avx2"],  # which has kernels of its own, for int16 and for int8 with no dot instruction
    "-march=skylake-avx512": ["avx512_vnni", "avx512_zen"],
}
# The builds share their source for float32 and bf16, so each takes one.
SELECTIONS = {
    "-mavx2 -mfma": "not bfloat16",
    "-march=skylake-avx512": "not float32 and (not zen or (matrices and not int8))",
}
RUNNABLE = {flags: [x for x in builds if x in usable_builds()] for flags, builds in SANITIZED.items()}


@pytest.mark.parametrize("flags", [flags for flags in RUNNABLE if RUNNABLE[flags]] or [""])
def test_under_address_sanitizer(tmp_path, flags):
    """Unoptimised, every load and store in the source is checked, and it compiles ten times as fast."""
    program = compiled(tmp_path, require_tool("g++"), "-O0", "-fsanitize=address", *flags.split())
    commands = {build: [program] for build in RUNNABLE.get(flags, ["baseline"])}
    run_kernel_tests(commands, SELECTIONS.get(flags, ""))


@pytest.mark.skipif(platform.machine() == "aarch64", reason="the ordinary tests run this build")
def test_on_arm_under_emulation(tmp_path):
    program = compiled(tmp_path, require_tool("aarch64-linux-gnu-g++"), "-O2")
    command = [require_tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", program]
    run_kernel_tests(dict.fromkeys(["baseline", "neon_dot"], command), "baseline or int8 or int4")
