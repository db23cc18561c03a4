"""Builds the native CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("batchgen/engine/kernels/csrc")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-w",
    "-fopenmp",
    "-fno-wrapv",
    "-ffp-contract=off",
    "-fvisibility=hidden",
]

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BUILDS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildEachApart(build_ext):
    """The builds share a source file, so each needs its own folder for the object file."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, extension: Extension) -> None:
        apart = copy.copy(self)
        apart.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(apart, extension)


def library(name: str, source: str, compile_flags: list[str], link_flags: list[str]) -> Extension:
    return Extension(
        f"batchgen.engine.kernels._{name}",
        sources=[str(SOURCE / source)],
        depends=[str(header) for header in sorted(SOURCE.glob("*.h"))],
        extra_compile_args=compile_flags,
        extra_link_args=link_flags,
        language="c++",
        optional=True,  # with no compiler the package still installs, and uses the reference kernels
    )


setup(
    cmdclass={"build_ext": BuildEachApart},
    ext_modules=[
        library("processor", "processor.cpp", [], []),
        *(library(name, "library.cpp", FLAGS + flags, ["-fopenmp"]) for name, flags in BUILDS.items()),
    ],
)
