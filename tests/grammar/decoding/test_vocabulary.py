"""Tokenizers of other kinds than the byte-level one that the other tests use."""

import json
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from batchgen.errors import JobError
from batchgen.grammar import Vocabulary
from benchmarks.models import REVISIONS, SMOL
from tests.grammar.driver import CONTROL, END, drive, hostile, load, obj, small_tokenizer, wants

SCHEMA = obj(unrecognised_reasons={"type": "string", "maxLength": 12}, ok={"type": "boolean"})
TEXT = '{"unrecognised_reasons": "é 😴", "ok": true}'


def sentencepiece_like(style):
    merges = [("▁", '"'), ('"', ":"), ("o", "k"), ("▁", "t"), ("▁", "{")]
    pieces = [*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    pieces += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.add_special_tokens(CONTROL)
    if style == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def check(tokenizer):
    vocabulary = Vocabulary(tokenizer.to_str(), end_tokens=[END], width=tokenizer.get_vocab_size())
    constraint = load(schema=SCHEMA).compile(vocabulary, max_tokens=90)
    run = drive(constraint, wants(TEXT))
    assert (run.answer.status, run.answer.text, tokenizer.decode(run.tokens)) == ("ok", TEXT, TEXT)
    for seed in range(20):
        answer = drive(constraint, hostile(random.Random(seed))).answer
        assert len(json.loads(answer.text)["unrecognised_reasons"]) <= 12
    return constraint


@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_a_tokenizer_that_prepends_a_space(style):
    check(sentencepiece_like(style))


def test_a_byte_level_tokenizer_that_prepends_a_space():
    tokenizer = Tokenizer.from_str(small_tokenizer().to_str())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    check(tokenizer)


def test_a_tokenizer_that_changes_text_before_splitting_it():
    tokenizer = Tokenizer.from_str(small_tokenizer().to_str())
    tokenizer.normalizer = normalizers.NFC()
    vocabulary = Vocabulary(tokenizer.to_str(), end_tokens=[END], width=tokenizer.get_vocab_size())
    label = "cafe\u0301 noir"
    answer = drive(load(choices=[label, "tea"]).compile(vocabulary, max_tokens=None), wants(label)).answer
    assert (answer.status, answer.text) == ("ok", label)


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase()),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Sequence([normalizers.Strip()])),
        lambda tokenizer: setattr(
            tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)
        ),
        lambda tokenizer: tokenizer.enable_truncation(3),
        lambda tokenizer: tokenizer.enable_padding(length=64),
    ],
)
def test_text_is_split_as_it_is_whatever_the_tokenizer_would_do_first(change):
    tokenizer = Tokenizer.from_str(small_tokenizer().to_str())
    change(tokenizer)
    definition = json.dumps(json.loads(tokenizer.to_str()), sort_keys=True)
    vocabulary = Vocabulary(definition, end_tokens=[END], width=tokenizer.get_vocab_size())
    text = "The Old Oak was a lighthouse "
    assert vocabulary.encode(text.encode()) == small_tokenizer().encode(text).ids


def test_a_character_that_stands_for_a_space_is_not_one():
    tokenizer = sentencepiece_like("normalizer")
    vocabulary = Vocabulary(tokenizer.to_str(), end_tokens=[END], width=tokenizer.get_vocab_size())
    assert vocabulary.decode(vocabulary.encode("a▁b".encode())).decode() == "a▁b"


def test_an_added_token_is_text_unless_it_is_a_control_token():
    definition = json.loads(small_tokenizer().to_str())
    size = len(definition["model"]["vocab"])
    for number, content in enumerate(["<table>", "<think>"], size):
        definition["model"]["vocab"][content] = number
        definition["added_tokens"].append(
            definition["added_tokens"][0] | {"id": number, "content": content, "special": False}
        )
    vocabulary = Vocabulary(
        json.dumps(definition), end_tokens=[END], width=size + 2, control_tokens=[size + 1]
    )
    assert vocabulary.piece(size) == b"<table>" and not vocabulary.is_ordinary(size + 1)
    run = drive(load().compile(vocabulary, max_tokens=9), wants("<table>"))
    assert (run.answer.text, run.tokens[0]) == ("<table>", size)


@pytest.mark.slow
def test_a_real_tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json", revision=REVISIONS[SMOL]))
    opening = check(tokenizer).start().forced()
    assert len(opening) > 4 and opening == tokenizer.encode(TEXT).ids[: len(opening)]


def test_a_tokenizer_that_cannot_spell_every_byte_is_refused():
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "</s>": 2}, unk_token="a"))
    with pytest.raises(JobError, match="byte-level or byte-fallback"):
        Vocabulary(words.to_str(), end_tokens=[2], width=3)


def test_a_model_without_an_end_token_is_refused():
    with pytest.raises(JobError, match="eos_token_id"):
        Vocabulary(small_tokenizer().to_str(), end_tokens=[], width=300)
