import hashlib
import random

import numpy as np
import pytest

from batchgen.engine.memo import Memo
from batchgen.engine.request import AnyToken, Request, Sampling
from batchgen.engine.sampler import FewTokens, _among_few, sample
from batchgen.engine.sequence import Choice, Sequence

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


@pytest.mark.parametrize("seed", range(5))
def test_choices_among_few_tokens_come_out_together_as_they_do_alone(seed):
    rng, choices = np.random.default_rng(seed), []
    for _ in range(200):
        few = np.sort(rng.choice(500, rng.choice([2, 3, 77, 256]), replace=False))
        sampling = Sampling(rng.choice([0, 1e-9, 0.7, 5]), top_p=rng.choice([1, 1, 0.5]))
        bias = rng.normal(size=len(few)).astype(np.float32) if rng.random() < 0.1 else None
        choices.append(Choice(0, None, few, bias, sampling, rng.choice([0, rng.random(), 1 - 2**-53]), False))
    table = rng.integers(-8, 8, (200, 500)).astype(np.float32) / 3  # with many ties
    table[rng.random(table.shape) < 0.2] = -np.inf
    table[:20, ::9] = rng.choice([np.nan, np.inf], (20, 1))

    together = FewTokens(choices)
    chosen = together.choose(table[:, together.union].ravel()[together.cells])

    alone = [_among_few(row[each.few], each.few, each) for row, each in zip(table, choices, strict=True)]
    assert chosen == alone and (None, None) in alone


def test_a_sample_s_number_is_the_hash_of_its_seed_and_all_its_tokens():
    """Stored samples were drawn so, however much of the hash is now shared between prompts."""
    rng, memo = random.Random(0), Memo()
    stem = [rng.randrange(50_000) for _ in range(700)]
    for _ in range(60):
        sampling = Sampling(1.0, seed=rng.choice([0, 7]), sample=rng.choice([0, 0, 2]))
        prompt = stem[: rng.choice([1, 63, 64, 128, 650, 700])] + [5] * rng.choice([0, 1, 70])
        sequence = Sequence(Request(prompt, AnyToken(9), 9, sampling), memo)
        for token in range(3):
            sequence.fork().choose(8)
            data = (
                f"{sampling.seed}/{sampling.sample}/0/".encode() + np.array(sequence.tokens, "<u4").tobytes()
            )
            digest = hashlib.blake2b(data, digest_size=8).digest()
            assert sequence.choice.uniform == (int.from_bytes(digest, "little") >> 11) / 2**53
            sequence.choose(token)
