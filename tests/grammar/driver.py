"""Runs a guide as the engine does, with a scripted model in place of logits."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from batchgen.grammar import Answer, AnswerFormat, Constraint, Vocabulary, load_format
from batchgen.grammar.decoding.matchers import byte_matcher
from benchmarks.models import REVISIONS

CONTROL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
END = 2
# Model-written text from which the test tokenizer learns tokens that straddle JSON's punctuation.
_CORPUS = """
{"name": "The Old Oak", "ok": true, "wet": false, "near": null, "tools": ["saw", "awl", "file"]}
{"a": [[], {}], "size": "small", "b": "smaller", "c": "smallest"}
{"d": {"e": [1, 12, 120, -3.5], "f": [{"g": ""}, {"g": "é"}]}}
{"story": "Once upon a time there was a lighthouse, and the keeper said \\"hello\\".\\n", "pages": 999}
The reasons are unrecognised; the recognised reason is a teal kettle. Три козы, 三只山羊 😴\n\n    good bad
"""
# From the bytes written so far and the allowed tokens, picks one.
Model = Callable[[Vocabulary, bytes, np.ndarray], int]


@cache
def small_tokenizer(size: int = 480) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=CONTROL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return tokenizer


@cache
def small_vocabulary() -> Vocabulary:
    tokenizer = small_tokenizer()
    return Vocabulary(tokenizer.to_str(), end_tokens=[END], width=tokenizer.get_vocab_size())


@cache
def spellings(vocabulary: Vocabulary) -> dict[bytes, int]:
    return {vocabulary.decode([token]): token for token in vocabulary.tokens_in(vocabulary.text_mask)}


@dataclass
class Run:
    answer: Answer
    tokens: list[int] = field(default_factory=list)
    choices: int = 0


def drive(constraint: Constraint, model: Model, budget: int | None = None, row: str = "") -> Run:
    guide, vocabulary = constraint.start(budget, row), constraint.vocabulary
    limit = (budget or constraint.max_tokens) + constraint.thinking_tokens
    tokens, choices = list(guide.forced()), 0
    while not guide.done:
        assert len(tokens) < limit, "the guide should be done once the budget is spent"
        mask = guide.allowed()
        assert len(mask) == -(-vocabulary.width // 32)
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)
        if guide.done:
            break
        tokens.append(model(vocabulary, vocabulary.decode(tokens), allowed))
        assert allowed[tokens[-1]]
        choices += 1
        if (other := guide.accept(tokens[-1])) is not None:
            tokens[-1] = other
        tokens += guide.forced()
    assert len(tokens) <= limit
    return Run(guide.answer(), tokens, choices)


def load(**form: object) -> AnswerFormat:
    return load_format(**form, base=Path())


def compiled(max_tokens: int | None = None, **form: object) -> Constraint:
    return load(**form).compile(small_vocabulary(), max_tokens=max_tokens)


def ask(model: Model, max_tokens: int | None = None, **form: object) -> Answer:
    return drive(compiled(max_tokens, **form), model).answer


def prefers(*pieces: str) -> Model:
    """Takes the first of these tokens that is allowed, or else ends, or else takes the lowest."""

    def model(vocabulary, written, allowed):
        ranked = [*(spellings(vocabulary).get(piece.encode()) for piece in pieces), *vocabulary.end_tokens]
        return next((t for t in ranked if t is not None and allowed[t]), int(allowed.argmax()))

    return model


CLOSES = prefers('"', "}", "]", ",", "0", " ")


def wants(text: str | bytes, otherwise: Model = CLOSES) -> Model:
    """Writes `text` in the longest allowed tokens for as long as the grammar lets it."""
    target = text.encode() if isinstance(text, str) else text

    def model(vocabulary, written, allowed):
        if target.startswith(written):
            rest = target[len(written) :]
            ranked = [spellings(vocabulary).get(rest[:n]) for n in range(min(len(rest), 24), 0, -1)]
            for token in ranked or vocabulary.end_tokens:
                if token is not None and allowed[token]:
                    return token
        return otherwise(vocabulary, written, allowed)

    return model


def means(text: str) -> Model:
    """Writes `text` for one answer, and finds its place in it again after the guide has stepped in."""
    target, expected, at, last = text.encode(), b"", 0, 0

    def model(vocabulary, written, allowed):
        nonlocal expected, at, last
        if written.startswith(expected) and target.startswith(written[len(expected) :], at):
            at += len(written) - len(expected)
        else:
            ends = (written[-length:] for length in range(min(len(written), 12), 0, -1))
            start = last
            at = next((target.index(end, start) + len(end) for end in ends if end in target[start:]), at)
        last, token = at, wants(target[at:])(vocabulary, b"", allowed)
        expected, at = written + vocabulary.decode([token]), at + len(vocabulary.decode([token]))
        return token

    return model


def can_write(text: str, **form: object) -> bool:
    """Whether a model that wants exactly this text gets it as an `ok` answer."""
    answer = ask(wants(text), max_tokens=len(text.encode()) + 60, **form)
    return answer.status == "ok" and answer.text == text


def hostile(rng: random.Random) -> Model:
    """Random, with a taste for a few of the tokens that open, repeat, escape or never end."""
    pool = [*'"{}[],\\9 0-.e\nu1', " [", " {", ' "', '",', '"}', "],", "null", "d", "é", ":", "/"]
    favourites, bias = rng.sample(pool, rng.randint(2, 12)), rng.choice([0.3, 0.7, 0.95])

    def model(vocabulary, written, allowed):
        liked = [*(spellings(vocabulary).get(piece.encode()) for piece in favourites), *vocabulary.end_tokens]
        liked = [token for token in liked if token is not None and allowed[token]]
        if liked and rng.random() < bias:
            return rng.choice(liked)
        return int(rng.choice(np.flatnonzero(allowed)))

    return model


@cache
def hub_vocabulary(name: str) -> Vocabulary:
    """A real tokenizer, for slow tests."""
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json", revision=REVISIONS[name]))
    ends = [tokenizer.token_to_id("<|endoftext|>")]
    return Vocabulary(tokenizer.to_str(), end_tokens=ends, width=tokenizer.get_vocab_size())


def obj(**properties: object) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties)}


def follows(answers: AnswerFormat, text: str) -> bool:
    """Whether the grammar alone, without the validator, accepts the text."""
    matcher = byte_matcher(answers.lark)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def row(answers: AnswerFormat, text: str | None) -> dict:
    columns = answers.to_columns([text])
    return {field.name: column[0].as_py() for field, column in zip(answers.fields, columns, strict=True)}
