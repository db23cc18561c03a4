import numpy as np
import pytest

from batchgen.engine.request import Sampling
from batchgen.engine.sampler import sample

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])


def shares(**sampling):
    logits = np.log(PROBABILITIES).astype(np.float32)
    picks = [sample(logits, Sampling(**sampling), (n + 0.5) / 2000) for n in range(2000)]
    return np.bincount(picks, minlength=5) / 2000


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_k": 99}, PROBABILITIES),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1e-9}, [0, 1, 0, 0, 0]),
    ],
)
def test_the_distribution(sampling, weights):
    np.testing.assert_allclose(shares(**sampling), np.divide(weights, np.sum(weights)), atol=1e-3)
