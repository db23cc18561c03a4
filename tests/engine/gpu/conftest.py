"""These tests run in Triton's interpreter, or on a real GPU with BATCHGEN_TEST_DEVICE=cuda."""

import importlib.util
import os

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return torch.empty(0, device=os.environ.get("BATCHGEN_TEST_DEVICE", "cpu")).device
