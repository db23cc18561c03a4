"""Predicts what a server will charge for the pending prompts."""

import math
from collections import Counter
from collections.abc import Iterable

from batchgen.answering.answerer import Prompt
from batchgen.job.sections import Price
from batchgen.prompts.rough import rough_count
from batchgen.questions.question import Question
from batchgen.tools.forecast.timing import Estimate


def costs(
    price: Price | None, pending: Iterable[Prompt], prompt_tokens: int, sample: Estimate | None
) -> tuple[float, float] | tuple[None, None]:
    """The likely cost, and the cost if every answer uses its whole budget. Neither counts retries."""
    if price is None:
        return None, None
    asked = Counter(prompt.question for prompt in pending)
    likely = sum(
        count * (sample.output_tokens if sample else _likely_tokens(question))
        for question, count in asked.items()
    )
    most = sum(count * question.max_tokens for question, count in asked.items())
    return price.of(prompt_tokens, likely), price.of(prompt_tokens, max(likely, most))


def _likely_tokens(question: Question) -> float:
    """With no sample to go by: the geometric mean of the shortest answer and the longest."""
    fewest = min(rough_count(each.text) for each in question.format.shortest)
    return math.sqrt(max(fewest, 1) * question.max_tokens)
