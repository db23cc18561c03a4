"""Tokenizing a shared start only once changes no token."""

import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from batchgen.prompts.overlaps import encode_overlapping

WORDS = [
    "the",
    "heron",
    "her",
    "on",
    "12345",
    "7",
    "é",
    "水",
    "it's",
    ",",
    "\n",
    "\n\n",
    " ",
    "   ",
    "<|end|>",
]


def words(rng, count):
    return "".join(rng.choice(WORDS) + rng.choice(["", " ", " "]) for _ in range(count))


def trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "byte level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "leading space":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.train_from_iterator([words(random.Random(n), 100) for n in range(30)], trainer)
    return tokenizer


@pytest.mark.parametrize("kind", ["byte level", "metaspace", "leading space", "tokens across words"])
def test_the_tokens_are_those_of_each_text_alone(kind):
    rng, tokenizer, lengths = random.Random(0), trained(kind), []

    def encode(texts):
        lengths.extend(map(len, texts))
        return [tokenizer.encode(text).ids for text in texts]

    system = words(rng, 80)
    passages = [system + words(rng, rng.choice([0, 9, 200])) for _ in range(20)]
    texts = sorted(rng.choice(passages) + words(rng, rng.choice([0, 1, 9])) for _ in range(200))
    encoded, work = encode_overlapping(encode, texts), sum(lengths)

    assert encoded == encode(texts)
    assert kind != "byte level" or work < sum(map(len, texts)) / 3
