"""Finds the device that a job asks for, and says what it has. Loads no Triton."""

import gc
import logging

import torch

from batchgen.engine.kernels.faults import raise_if_lost
from batchgen.engine.resources import free_memory
from batchgen.engine.settings import EngineSettings
from batchgen.errors import JobError

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def choose_device(settings: EngineSettings, *, quantized: bool = False) -> torch.device:
    """A GPU always has its index, so that it equals the device of the tensors on it."""
    settings.check_device(quantized=quantized)
    kind, _, index = settings.device.partition(":")
    if kind == "auto":
        if settings.names_cpu_kernels or not torch.cuda.is_available():
            return CPU
        if quantized:
            log.warning(
                "`quantize: int8` is for CPUs, so this run leaves the GPU idle. Remove it to use the GPU."
            )
            return CPU
    elif kind == "cpu":
        return CPU
    elif kind == "mps":
        if not torch.backends.mps.is_available():
            raise JobError("`engine.device` is mps, but torch finds no Apple GPU. Use auto or cpu.")
        return torch.device("mps", 0)
    elif not torch.cuda.is_available():
        raise JobError(f"`engine.device` is {settings.device}, but {why_no_gpu()}, or use auto or cpu.")
    if index and int(index) >= (count := torch.cuda.device_count()):
        raise JobError(f"`engine.device` is {settings.device}, but the last GPU here is cuda:{count - 1}.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch"
    return "torch finds no GPU. Check the driver and CUDA_VISIBLE_DEVICES"


def default_dtype(device: torch.device) -> torch.dtype:
    """For a GPU, or for Triton's interpreter on a CPU. GPUs before Ampere only emulate bf16."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def free_on(device: torch.device) -> int:
    """In bytes, after returning what torch holds for nothing, such as an earlier engine's cache."""
    if device.type == "cpu":
        return free_memory()
    gc.collect()
    if device.type == "mps":
        torch.mps.empty_cache()
        allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return max(0, min(allowed, free_memory()))
    raise_if_lost(device, "an earlier run")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def taken_on(device: torch.device) -> int:
    """In bytes, by torch's tensors and by the driver itself. 0 where a CPU stands in for the GPU."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return total - free
