"""What a user may choose about training, and the rules that choose the rest."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError

from batchgen.errors import JobError
from batchgen.job.sections import Count, Section

LORA_ALPHA = 32  # with it fixed, the best learning rate hardly depends on the rank
_WARM_UP = 0.06  # of the steps


class TuningOptions(Section):
    epochs: Count | None = None
    rank: Annotated[Count, Field(le=1024)] = 16
    learning_rate: Annotated[float, Field(gt=0, lt=1)] | None = None
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    limit: Count | None = None
    seed: int | None = None  # by default the job's
    examples: bool = True  # whether the tuned job keeps its `examples` and `nearest`

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """None stands for the default."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise JobError(f"`{first['loc'][0]}` {problem}. It is {first['input']!r}.") from None


@dataclass(frozen=True)
class Recipe:
    count: int  # of the labelled prompts
    epochs: int
    batch_size: int
    rank: int
    learning_rate: float | None  # by default it follows the model's width
    seed: int

    @classmethod
    def of(cls, options: TuningOptions, count: int, seed: int) -> Self:
        """Few labels are gone over many times in small steps, and many labels once in large ones."""
        epochs = options.epochs or min(8, max(1, round(90 / math.sqrt(count))))
        batch_size = min(32, max(4, round(math.sqrt(count) / 5)))
        return cls(count, epochs, batch_size, options.rank, options.learning_rate, seed)

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(self.count / self.batch_size)

    def batches(self) -> Iterator[list[int]]:
        """Each step's prompts, by their positions."""
        for epoch in range(self.epochs):
            order = random.Random(f"{self.seed} {epoch}").sample(range(self.count), self.count)
            yield from (order[n : n + self.batch_size] for n in range(0, self.count, self.batch_size))

    def rate_at(self, step: int, width: int) -> float:
        """It rises for a few steps, and then falls in a line to nothing. Wider models need less."""
        warm_up = math.ceil(_WARM_UP * self.steps)
        share = min((step + 1) / warm_up, (self.steps - step) / max(1, self.steps - warm_up), 1.0)
        return share * (self.learning_rate or 0.02 / math.sqrt(width))
