"""The seam between the pipeline and whoever answers: prompts go in as text, and finished answers come out."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from batchgen.grammar.answer import Cells
from batchgen.questions.checks import Rejection, Row
from batchgen.questions.priors import LabelOdds
from batchgen.questions.question import Question
from batchgen.store.answers import StoredAnswer

WINDOW_PROMPTS = 256
_WINDOW_CHARACTERS = 1 << 20


@dataclass(frozen=True, slots=True)
class Prompt:
    key: bytes
    question: Question
    text: str
    sample: int = 0
    slots: int = 1  # how many of the output's answers it gives
    attempt: int = 0  # a later one follows a rejected answer, and is free to differ from it
    wants_odds: bool = False  # for calibration
    rejection: Rejection | None = None  # of the last attempt, to show to the model
    rows: Sequence[Row] = ()  # those that have this prompt, for the job's `check`
    cells: str = ""  # as JSON, those that the answer is drawn from

    @property
    def drawn_from(self) -> Cells | None:
        return json.loads(self.cells) if self.cells else None


@dataclass(frozen=True, slots=True)
class Answered:
    prompt: Prompt
    answer: StoredAnswer
    retryable: bool = False  # it is an error that another attempt may avoid
    odds: Sequence[LabelOdds] = ()


class Answerer(Protocol):
    """Starts at its first prompt, and adds what it uses to the summary that it was opened with."""

    @property
    def hungry(self) -> bool:
        """Whether it could use more prompts. A step while it is hungry says that there are none for now."""

    @property
    def busy(self) -> bool:
        """Whether any prompt is still to be answered."""

    def submit(self, prompts: Sequence[Prompt]) -> None:
        """Their keys differ from those of all the prompts that it holds. Neighbours share prefixes best."""

    def step(self) -> list[Answered]:
        """Works for a moment, and returns what has finished, which may be nothing."""

    def cancel(self) -> None:
        """Drops every prompt, and frees what answering took. It is safe after any exception."""


def answer_all(answerer: Answerer, prompts: Iterable[Prompt]) -> Iterator[list[Answered]]:
    """Yields after every step, with or without answers, so that the caller can save, report and stop."""
    for window in windows(prompts):
        while not answerer.hungry:
            yield answerer.step()
        answerer.submit(window)
    while answerer.busy:
        yield answerer.step()


def windows(prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
    window: list[Prompt] = []
    characters = 0
    for prompt in prompts:
        window.append(prompt)
        characters += len(prompt.text)
        if len(window) == WINDOW_PROMPTS or characters > _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window
