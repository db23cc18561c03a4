"""Speculative decoding: guess a sequence's next tokens, and check them all in one step.

A guess is kept only when it is the token that the sampler picks at its position, so answers never change.
A step has a fixed cost, that of reading the weights, beside its cost for each token. Guessing saves steps
and wastes tokens, and so pays only while few sequences share that fixed cost.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass
from typing import Protocol

from batchgen.engine.scheduler import Draft, Scheduler, Step
from batchgen.engine.sequence import Choice, Sequence

MOST_CHOICES = 12  # in one draft


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    kind: Hashable  # guesses of one kind are right about equally often


class Drafter(Protocol):
    def prepare(self, sequences: SequenceOf[Sequence]) -> None:
        """Called before a step's guesses, with the sequences that they will be for."""

    def guesses(self, origin: Sequence, ahead: Sequence) -> Iterator[Guess]:
        """For the next token of `ahead`, which is a fork of `origin` that has taken earlier guesses."""

    def remember(self, finished: SequenceOf[Sequence]) -> None: ...


class Speculator:
    def __init__(self, drafter: Drafter, step_cost: float, *, always: bool = False) -> None:
        """`step_cost` is a step's fixed cost, counted in tokens. `always` drafts in full batches too."""
        self._drafter = drafter
        self._step_cost = step_cost
        self._always = always
        self._tried: Counter[Hashable] = Counter()
        self._right: Counter[Hashable] = Counter()
        self._open: dict[Sequence, list[tuple[int, Guess]]] = {}  # this step's guesses, by position

    def add_drafts(self, scheduler: Scheduler, step: Step) -> None:
        self._open = {}
        crowded = scheduler.waiting and len(scheduler.running) < scheduler.limits.max_sequences
        if not self._always and (crowded or len(scheduler.running) > self._step_cost / 2):
            return
        choosing, saving = step.choosing, self._step_cost / len(scheduler.running)
        self._drafter.prepare([chunk.sequence for chunk in choosing])
        for chunk in choosing:
            scheduler.add_draft(step, chunk, self._draft(chunk.sequence, saving))

    def learn(self, step: Step, finished: SequenceOf[Sequence]) -> None:
        """Called once the step's tokens have been added to its sequences."""
        for chunk in step.chunks if self._open else ():
            self._score(chunk.sequence)
        self._drafter.remember(finished)

    def _score(self, sequence: Sequence) -> None:
        for position, guess in self._open.pop(sequence, ()):
            if position >= len(sequence.tokens):
                break
            self._tried[guess.kind] += 1
            if sequence.tokens[position] != guess.token:
                break
            self._right[guess.kind] += 1

    def _draft(self, sequence: Sequence, saving: float) -> Draft:
        """`saving` is what one step fewer is worth to this sequence, in tokens."""
        ahead, chance, stop = sequence.fork(), 1.0, len(sequence.tokens)
        guesses = self._open[sequence] = []
        choices: list[Choice] = []
        while len(choices) < MOST_CHOICES and not ahead.choice.weighs_mask:  # no guess could give its mass
            allowed = [
                guess for guess in self._drafter.guesses(sequence, ahead) if ahead.choice.allows(guess.token)
            ]
            if not allowed:
                break
            guess = max(allowed, key=self._chance)
            guesses.append((stop, guess))  # one that is not drafted is still scored, so no kind starves
            chance *= self._chance(guess)
            # The most tokens that it is worth, with those that it forces.
            worth = math.inf if self._always and not choices else chance * saving / (1 - chance)
            if worth < 1:
                break
            ahead.choose(guess.token)
            if ahead.tokens[stop] != guess.token:  # the guide put another token in its place
                break
            if ahead.finished or worth < len(ahead.tokens) - stop:
                break
            choices.append(ahead.choice)
            stop = len(ahead.tokens)
        return Draft(tuple(ahead.tokens[len(sequence.tokens) : stop]), tuple(choices))

    def _chance(self, guess: Guess) -> float:
        return (self._right[guess.kind] + 1) / (self._tried[guess.kind] + 2)
