"""A run's prompts as the cascade sees them: numbered, with a few numbers for each and no text."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from batchgen.answering.answerer import Prompt, windows
from batchgen.cascade import files
from batchgen.cascade.targets import Target
from batchgen.questions.prompter import Prompter
from batchgen.store.keys import KEY, Keys, Mask, find

Numbers = NDArray[np.intp]

_CHUNK_WINDOWS = 16
# Odd, so that multiplying by them loses nothing.
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


@dataclass(frozen=True, eq=False)
class PromptTable:
    keys: Keys  # sorted. A prompt's number is its position here
    prompt_of: NDArray[np.int32]  # by output row and question; -1 where no answer is needed
    failed: Mask  # the prompts that stand for a row's failure, and have no text
    prompters: Sequence[Prompter]
    targets: Sequence[Target | None]
    prompts: Callable[[Mask], Iterator[Prompt]]

    @cached_property
    def question_of(self) -> NDArray[np.int32]:
        questions = np.zeros(len(self.keys) + 1, np.int32)
        for question, prompts in enumerate(self.prompt_of.T):
            questions[prompts] = question
        return questions[:-1]

    @cached_property
    def closed(self) -> Mask:
        """The prompts that a student could answer."""
        has_target = np.array([each is not None for each in self.targets])
        return np.asarray(has_target[self.question_of] & ~self.failed)

    @cached_property
    def slots(self) -> NDArray[np.int64]:
        """How many answers in the output each prompt gives."""
        return np.bincount(self.prompt_of.ravel() + 1, minlength=len(self.keys) + 1)[1:]

    @cached_property
    def slot_ids(self) -> NDArray[np.uint64]:
        """Names each slot by its prompt, its row's other prompts, and how many equal rows come before."""
        own = np.append(self.keys.view("<u8")[::2], np.uint64(0))[self.prompt_of]
        rows = own.sum(axis=1)
        order = np.argsort(rows, kind="stable")
        before = np.empty(len(rows), np.uint64)
        before[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
        return np.asarray(own + ((rows * _MIXERS[0] + before) * _MIXERS[1])[:, None])

    def target(self, question: int) -> Target:
        found = self.targets[question]
        assert found is not None
        return found

    def student_path(self, state: Path, question: int) -> Path:
        prompter = self.prompters[question]
        return files.student_path(state, [prompter.question.fingerprint.hex(), prompter.name])

    def by_slot(self, prompts: Mask) -> Mask:
        return np.append(prompts, False)[self.prompt_of]

    def mask(self, numbers: NDArray[np.integer]) -> Mask:
        """-1 is passed over."""
        chosen = np.zeros(len(self.keys) + 1, np.bool_)
        chosen[numbers] = True
        return chosen[:-1]

    def key_list(self, numbers: Numbers) -> list[bytes]:
        return [key.ljust(KEY.itemsize, b"\0") for key in self.keys[numbers].tolist()]

    def read(self, chosen: Mask) -> Iterator[tuple[Numbers, list[Prompt]]]:
        """The chosen prompts with their numbers, a bounded amount at a time."""
        pieces = windows(self.prompts(chosen)) if chosen.any() else iter(())
        while chunk := list(chain.from_iterable(islice(pieces, _CHUNK_WINDOWS))):
            yield find(self.keys, np.array([prompt.key for prompt in chunk], KEY))[1], chunk


def own_text(prompt: Prompt) -> str:
    """Without the nearest examples that it shows the model."""
    return str(json.loads(prompt.text)[-1][1]) if prompt.question.preamble.row_examples else prompt.text
