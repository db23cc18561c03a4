"""What a user may set about the engine, and what a plan tells it. Loads no torch."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, field_validator

from batchgen.engine.kernels.builds import usable_builds
from batchgen.engine.pages import pages_for
from batchgen.errors import JobError

DType = Literal["auto", "bfloat16", "float16", "float32"]

SPECULATION_MODES = ("auto", "always", "off")
UNPLANNED_IDLE_TOKENS = 32_768
GPU_DEFAULTS = {"max_batch_tokens": 8192, "max_sequences": 1024}


@dataclass(frozen=True)
class Precision:
    """The numbers that a job asks a model to compute in. Its text is part of every stored key."""

    dtype: DType = "auto"
    quantize: Literal["int8"] | None = None

    def __str__(self) -> str:
        return f"{self.dtype} {self.quantize}" if self.quantize else self.dtype


class EngineSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    device: str = "auto"
    kernels: Literal[
        "auto",
        "cpu",
        "reference",
        "triton",
        "baseline",
        "neon_dot",
        "avx2",
        "avx2_vnni",
        "avx512",
        "avx512_vnni",
        "avx512_bf16",
        "avx512_zen",
    ] = "auto"
    threads: PositiveInt | None = None
    kv_cache: ByteSize | None = None
    max_batch_tokens: PositiveInt = 512
    max_sequences: PositiveInt = 192
    share_prefixes: bool = True
    cuda_graphs: bool = True
    tensor_parallel: PositiveInt = 1
    speculate: str = Field(default="auto", min_length=1)  # one of SPECULATION_MODES, or a draft model

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", value):
            raise ValueError("must be auto, cpu, cuda, mps, or one GPU such as cuda:1")
        return value

    @field_validator("speculate", mode="before")
    @classmethod
    def _switch_as_mode(cls, value: object) -> object:
        if isinstance(value, dict) and value.keys() == {"model"}:
            return value["model"]
        words = {"true": "auto", "on": "auto", "yes": "auto", "false": "off", "no": "off", "none": "off"}
        return words.get(str(value).lower(), str(value) if isinstance(value, Path) else value)

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in SPECULATION_MODES else self.speculate

    @property
    def names_cpu_kernels(self) -> bool:
        return self.kernels not in ("auto", "reference", "triton")

    def for_gpu(self) -> "EngineSettings":
        """With a GPU's batch sizes wherever the job names none."""
        unset = {name: value for name, value in GPU_DEFAULTS.items() if name not in self.model_fields_set}
        return self.model_copy(update=unset)

    def check_device(self, *, quantized: bool = False) -> None:
        """Refuses what no machine could run."""
        names_gpu = self.device not in ("auto", "cpu")
        if names_gpu and self.names_cpu_kernels:
            raise JobError(
                f"`engine.kernels: {self.kernels}` is for CPUs, but `engine.device` is {self.device}. "
                "Remove one."
            )
        if self.device == "mps" and self.kernels == "triton":
            raise JobError(
                "`engine.kernels: triton` is for NVIDIA GPUs, but `engine.device` is mps. Remove one."
            )
        if quantized and (names_gpu or self.kernels == "triton"):
            other = f"device: {self.device}" if names_gpu else "kernels: triton"
            raise JobError(f"`model.quantize: int8` is for CPUs, and excludes `engine.{other}`. Remove one.")

    def native_build(self) -> str | None:
        """The compiled kernels to use on a CPU, or None for others."""
        self.check_device()
        builds = usable_builds()
        if self.kernels in ("reference", "triton") or (self.kernels == "auto" and not builds):
            return None
        if not builds:
            raise JobError("the native kernels are not built. Install a C++ compiler and reinstall batchgen.")
        if self.kernels in ("auto", "cpu"):
            return builds[-1]
        if self.kernels not in builds:
            raise JobError(f"this machine cannot run `{self.kernels}`. It can run {', '.join(builds)}.")
        return self.kernels


@dataclass(frozen=True)
class Demand:
    """Upper bounds on a stream of requests that is sorted by prefix."""

    requests: int
    longest: int  # tokens in a prompt and its answer
    shared: int  # leading tokens that all have in common
    planned: bool = True  # False when later requests may come back to any earlier prefix, as in SQL

    @classmethod
    def unplanned(cls, context_length: int) -> "Demand":
        return cls(sys.maxsize, context_length, 0, planned=False)

    @property
    def idle_pages(self) -> int:
        """How many pages to keep for their prefixes alone.

        Sorted prompts can share only with their predecessor, whose pages are the newest to fall idle.
        """
        return 2 * pages_for(self.longest) if self.planned else pages_for(UNPLANNED_IDLE_TOKENS)

    def pages(self, settings: EngineSettings) -> int:
        """Enough that no sequence ever waits for a page."""
        shared = self.shared if settings.share_prefixes else 0
        each = pages_for(self.longest - shared) + 3  # a copied page, its source, and the scheduler's spare
        idle = 0 if self.planned else self.idle_pages
        return pages_for(shared) + min(self.requests, settings.max_sequences) * each + idle
