import pytest
import torch


@pytest.fixture
def two_threads():
    """So that a kernel divides its work, however few threads the tests have."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
