"""What the output cost: the speed over time, and where the tokens went."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from batchgen.quality.report.charts import Bar, Curve, step_curve

_STEPS = 60
# Rows finish in bursts, so a rate over less time than this is mostly noise.
_SHORTEST_STEP = 2.0

Run = Mapping[str, Any]


@dataclass(frozen=True)
class Effort:
    runs: int
    seconds: float
    generated: int
    reused: int
    engine: str
    tokens: list[Bar]
    saved_share: float
    rows_curve: Curve | None
    tokens_curve: Curve | None


def effort(runs: Sequence[Run]) -> Effort | None:
    """Of the runs that generated the output's answers, oldest first."""
    if not runs:
        return None

    def total(name: str) -> Any:
        return sum(run["summary"].get(name, 0) for run in runs)

    generated, reused, last = total("generated"), runs[0]["summary"]["reused"], runs[-1]["summary"]
    prompt, output, shared, forced = (total(f"{n}_tokens") for n in ("prompt", "output", "shared", "forced"))
    # A stored answer does not record its length, so it is taken to be as long as the new ones.
    spared = round(reused * (prompt + output) / generated)
    tokens = [
        Bar("Reused", spared, "reused", "about; stored answers, duplicate rows"),
        Bar("Shared", shared, "shared", "prefixes computed for another row"),
        Bar("Read", prompt - shared, "read", "the rest of the prompts"),
        Bar("Forced", forced, "forced", "the schema left no choice"),
        Bar("Generated", output - forced, "generated", "chosen by the model"),
    ]
    return Effort(
        runs=len(runs),
        seconds=total("run_seconds"),
        generated=generated,
        reused=reused,
        engine=f"{last['kernels']}, {last['precision']}",
        tokens=tokens,
        saved_share=max(0.0, 1 - total("computed_tokens") / max(prompt + output + spared, 1)),
        rows_curve=_curve(runs, 1),
        tokens_curve=_curve(runs, 2),
    )


def _curve(runs: Sequence[Run], column: int) -> Curve | None:
    timelines = [
        line for run in runs if len(line := run.get("timeline") or []) > 1 and line[-1][0] > line[0][0]
    ]
    if not timelines:
        return None
    lengths = [line[-1][0] - line[0][0] for line in timelines]
    shortest = max(sum(lengths) / _STEPS, min(_SHORTEST_STEP, sum(lengths) / 4))
    steps = [step for line in timelines for step in _rates(line, column, shortest)]
    return step_curve(steps, list(accumulate(lengths))[:-1])


def _rates(
    timeline: Sequence[Sequence[float]], column: int, shortest: float
) -> Iterator[tuple[float, float]]:
    start, end = timeline[0], timeline[-1]
    for point in timeline[1:]:
        length = point[0] - start[0]
        if point is end or (length >= shortest and end[0] - point[0] >= shortest / 2):
            yield length, (point[column] - start[column]) / length
            start = point
