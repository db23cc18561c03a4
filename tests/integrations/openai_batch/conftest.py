import pytest

from tests.integrations.openai_batch.batches import Batch


@pytest.fixture
def batch(tmp_path, tiny_model):
    return Batch(tmp_path, tiny_model)
