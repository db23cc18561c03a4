"""Teachers for cascades that cost nothing to ask, and model-written tables for them to answer."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from batchgen.answering.answerer import Answered, Answerer, Prompt
from batchgen.answering.retries import Retrying
from batchgen.store.answers import StoredAnswer
from batchgen.summary import Usage

TOPICS = ("billing", "delivery", "account", "returns")
RARE = "fraud"
KINDS = ("easy", "hard", "noisy", "rare-label", "sorted")

_STEP = 64


@dataclass
class Replay:
    """An Answerer whose answer is `reply(prompt)`. None stands for a failure."""

    reply: Callable[[Prompt], str | None]
    asked: list[bytes] = field(default_factory=list)
    _usage: Usage = field(default_factory=Usage)
    _on_loaded: Callable[[], None] = lambda: None
    _held: list[Prompt] = field(default_factory=list)

    @contextmanager
    def answering(self) -> Iterator["Replay"]:
        """It takes the place of the job's own."""

        @contextmanager
        def opened(*arguments: Any) -> Iterator[Answerer]:
            *_, self._usage, _, self._on_loaded = arguments
            try:
                yield Retrying(self, self._usage)
            finally:
                self.cancel()

        with mock.patch("batchgen.pipeline.generation.open_answerer", opened):
            yield self

    @property
    def hungry(self) -> bool:
        return not self._held

    @property
    def busy(self) -> bool:
        return bool(self._held)

    def submit(self, prompts: Sequence[Prompt]) -> None:
        self._on_loaded()
        self._held += prompts

    def step(self) -> list[Answered]:
        some, self._held = self._held[:_STEP], self._held[_STEP:]
        self._usage.generated += len(some)
        self.asked += [prompt.key for prompt in some]
        return [Answered(prompt, self._answer(prompt)) for prompt in some]

    def cancel(self) -> None:
        self._held = []

    def _answer(self, prompt: Prompt) -> StoredAnswer:
        if (text := self.reply(prompt)) is None:
            return StoredAnswer.failure(prompt.key, "the teacher failed")
        chances = [1.0] * len(prompt.question.format.fields) if prompt.question.spec.confidence else None
        return StoredAnswer(prompt.key, "ok", text, None, (), None, confidence=chances)


def messages(kind: str, rows: int, seed: int = 0) -> Iterator[tuple[str, str]]:
    """Distinct texts of made-up words, each with its topic.

    Two words of a text tell its topic. In a `hard` table each is as likely to be another topic's, in a
    `noisy` one 8% of the topics are drawn anew, and in a `rare-label` one 2% of the rows have a fifth. A
    `sorted` table has its topics in order, and ends with a twelfth of its rows that nothing tells.
    """
    words, generator = random.Random(0), random.Random(f"{kind} {seed}")

    def vocabulary(size: int) -> list[str]:
        return [
            "".join(words.choices("abcdefghijklmnopqrstuvwxyz", k=words.randint(4, 8))) for _ in range(size)
        ]

    filler, telling = vocabulary(2000), {topic: vocabulary(12) for topic in (*TOPICS, RARE)}
    for row in range(rows):
        topic = TOPICS[row * len(TOPICS) // rows] if kind == "sorted" else generator.choice(TOPICS)
        if kind == "rare-label" and generator.random() < 0.02:
            topic = RARE
        blurred = 0.5 if kind == "hard" else float(kind == "sorted" and row * 12 >= rows * 11)
        if blurred == 1:
            topic = generator.choice(TOPICS)
        sources = [generator.choice(TOPICS) if generator.random() < blurred else topic for _ in range(2)]
        text = [*generator.choices(filler, k=5), *(generator.choice(telling[each]) for each in sources)]
        generator.shuffle(text)
        if kind == "noisy" and generator.random() < 0.08:
            topic = generator.choice(TOPICS)
        yield f"{' '.join(text)} #{seed}-{row}", topic
