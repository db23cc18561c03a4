"""The kernels for NVIDIA GPUs. Only a run that uses them imports their modules, and with those Triton."""
