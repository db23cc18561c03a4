"""Tells a failure that a process can go on from, from one that has cost it its GPU.

After an illegal access or the like, every later CUDA call of the process fails, the reference kernels' too.
Libraries word such errors in many ways, and an error may surface calls later. So the device is asked.
"""

import ctypes

import torch

from batchgen.errors import BatchgenError

AVOID_KERNELS = "`engine.kernels: reference`, which avoids the Triton kernels"
AVOID_GRAPHS = f"`engine.cuda_graphs: false` or, if that fails too, {AVOID_KERNELS}"


class DeviceLost(BatchgenError):
    """Only a new process can use the GPU again."""


def raise_if_lost(device: torch.device, during: str, remedy: str = AVOID_KERNELS) -> None:
    """It waits for whatever the device is running."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        lost = DeviceLost(
            f"the GPU failed during {during} ({summary_of(error)}), and this process cannot use it again. "
            f"Finished answers are saved. Start again with {remedy}."
        )
        # To free pinned memory, torch makes a CUDA call from a destructor, where a failure aborts the
        # process. This reference is never given back, so the traceback's frames keep such tensors for good.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost))
        raise lost from error


def summary_of(error: BaseException) -> str:
    """Triton's messages quote the kernel's source, and CUDA's go on with advice on debugging."""
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])
