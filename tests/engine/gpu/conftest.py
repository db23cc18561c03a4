"""These tests run in Triton's interpreter, or on a real GPU with BATCHGEN_TEST_DEVICE=cuda."""

import importlib.util
import os
from dataclasses import replace

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return torch.empty(0, device=os.environ.get("BATCHGEN_TEST_DEVICE", "cpu")).device


@pytest.fixture(scope="session", autouse=True)
def no_overflow_conditions():
    """A quarter of the interpreter's time goes to conditions that it asserts only when it is debugging."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
