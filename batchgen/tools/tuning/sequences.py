"""The tokens that the engine would compute if the model gave a label as its answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from batchgen.answering.answerer import Prompt
from batchgen.answering.local import engine_request, tokenize
from batchgen.engine import sequence as engine
from batchgen.grammar import Vocabulary
from batchgen.grammar.decoding.vocabulary import Mask
from batchgen.model.language_model import local
from batchgen.prompts.chat import after_answer
from batchgen.questions.question import Question

_LONGEST_SPLIT = 32  # bytes


class Unwritable(ValueError):
    """The model could not choose this label as its answer."""


class LabelledPrompt(NamedTuple):
    prompt: Prompt
    label: str


class TokenTarget(NamedTuple):
    """A place where the model has a choice."""

    position: int  # of the token whose logits make it
    token: int
    allowed: Mask


@dataclass(frozen=True)
class TrainingSequence:
    tokens: Sequence[int]  # up to the last choice, since nothing depends on the rest
    targets: Sequence[TokenTarget]


def training_sequence(labelled: LabelledPrompt) -> TrainingSequence:
    """Walks the label under the engine's own guide, which forces what it would force in a run."""
    [(prompt, tokens)] = tokenize([labelled.prompt])
    vocabulary, answer = local(prompt.question.model).vocabulary, labelled.label.encode()
    request, guide = engine_request(prompt, tokens)
    sequence, targets = engine.Sequence(request), []
    split = vocabulary.encode(answer)
    usual = dict(
        zip(accumulate((len(vocabulary.decode([t])) for t in split), initial=0), split, strict=False)
    )
    while answer.startswith(written := vocabulary.decode(sequence.output)) and not sequence.finished:
        rest = answer[len(written) :]
        candidates = _starts(vocabulary, rest, usual.get(len(written))) if rest else _ends(prompt.question)
        if (token := next(filter(sequence.choice.allows, candidates), None)) is None:
            break
        targets.append(TokenTarget(len(sequence.tokens) - 1, token, sequence.choice.mask))
        sequence.choose(token)
    if sequence.finished and (given := guide.answer()).status == "ok" and given.text == labelled.label:
        if not targets:
            raise Unwritable("no other answer is allowed")
        return TrainingSequence(sequence.tokens[: targets[-1].position + 1].tolist(), targets)
    if sequence.num_output >= request.max_tokens:
        raise Unwritable("the label is longer than `max_tokens` allows")
    raise Unwritable("the grammar does not let the model write the label")


def _starts(vocabulary: Vocabulary, rest: bytes, usual: int | None) -> Iterator[int]:
    """Tokens that `rest` starts with: that of the whole answer's split, and then ever shorter ones."""
    if usual is not None:
        yield usual
    for size in range(min(len(rest), _LONGEST_SPLIT), 0, -1):
        yield from vocabulary.encode(rest[:size])[:1]


def _ends(question: Question) -> Iterator[int]:
    """First the one that the model has learnt to end its turn with."""
    model = local(question.model)
    if question.preamble.chat and model.chat_template:
        own = model.tokenizer.leading_control(after_answer(model.chat_template, model.special_tokens))
        yield from [] if own is None else [own]
    yield from model.end_tokens
