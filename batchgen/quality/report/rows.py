"""Which rows to look at: the least certain and the failed, and how confidence is spread."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchgen.gold.fields import AnswerField
from batchgen.io.duck import Session
from batchgen.prompts.cells import to_text
from batchgen.quality.tables import Output
from batchgen.questions.binding import prompt_variables
from batchgen.questions.checks import Row

ROWS = 20
BINS = 20
LONGEST_CELL = 300
_INPUT_COLUMNS = 4
_REASONS = 8
_FAILED = "shown WHERE status IN ('error', 'truncated')"


@dataclass(frozen=True)
class ShownRow:
    name: str
    inputs: dict[str, str | None]


@dataclass(frozen=True)
class Doubt:
    """A row's least certain field."""

    row: ShownRow
    field: str
    answer: str | None
    confidence: float
    correct: bool | None  # None without gold
    gold: str | None


@dataclass(frozen=True)
class Bin:
    right: int
    wrong: int
    unscored: int

    @property
    def cells(self) -> int:
        return self.right + self.wrong + self.unscored


def confidence_bins(db: Session, output: Output, scored: Sequence[AnswerField]) -> list[Bin]:
    """Creates the view `rated`. The table `shown` has every field, and `cells` those that are `scored`."""
    numbers = {field: number for number, field in enumerate(scored)}
    selects = [
        f"SELECT n, {n} AS own, {numbers.get(field, -1)} AS field, c{n} AS confidence"
        f" FROM shown WHERE c{n} NOTNULL"
        for n, field in enumerate(output.fields)
    ]
    db.run(f"CREATE VIEW rated AS {' UNION ALL '.join(selects)}")

    def count(source: str) -> dict[int, int]:
        place = f"greatest(0, least(floor(confidence * {BINS} + 1e-6), {BINS - 1}))::INTEGER"
        return dict(db.run(f"SELECT {place}, count(*) FROM {source} AND confidence NOTNULL GROUP BY 1"))

    every = count("rated WHERE true")
    right, wrong = (count(f"cells WHERE {test}") if scored else {} for test in ("correct", "NOT correct"))
    triples = ((every.get(n, 0), right.get(n, 0), wrong.get(n, 0)) for n in range(BINS if every else 0))
    return [Bin(hits, misses, total - hits - misses) for total, hits, misses in triples]


def least_certain(db: Session, output: Output) -> list[Doubt]:
    found = db.run(
        "SELECT n, min((confidence, own, field)) AS least"
        " FROM (FROM rated ORDER BY confidence, n, own LIMIT ?)"
        " GROUP BY n ORDER BY least[1], n LIMIT ?",
        [ROWS * len(output.fields), ROWS],
    )
    rows, doubts = _fetch(output, [n for n, _ in found]), []
    for n, (confidence, own, field) in found:
        [(answer,)] = db.run(f"SELECT a{own} FROM shown WHERE n = ?", [n])
        query = f"SELECT correct, gold FROM cells WHERE n = {n} AND field = {field}"
        correct, gold = next(iter(db.run(query) if field >= 0 else []), (None, None))
        doubts.append(Doubt(rows[n], output.fields[own].name, answer, confidence, correct, gold))
    return doubts


def failures(db: Session, output: Output) -> list[tuple[ShownRow, str, str | None]]:
    """Each with its status and error. Those with no answer come first."""
    found = db.run(f"SELECT n, status, error FROM {_FAILED} ORDER BY status, n LIMIT {ROWS}")
    rows = _fetch(output, [n for n, *_ in found])
    return [(rows[n], status, error) for n, status, error in found]


def reasons(db: Session) -> list[tuple[str, int]]:
    """One example of each kind of error, and its count. Errors that differ only in numbers are one kind."""
    return db.run(
        f"SELECT arg_min(error, n), count(*) FROM {_FAILED}"
        r" GROUP BY regexp_replace(error, '\d[\d,]*', '', 'g') ORDER BY 2 DESC, 1 LIMIT ?",
        [_REASONS],
    )


def row_name(output: Output, number: int, cells: Row) -> str:
    return to_text(cells[output.key]) if output.key else f"{number // output.samples + 1:,}"


def _fetch(output: Output, numbers: Sequence[int]) -> dict[int, ShownRow]:
    columns, key = _prompt_columns(output), output.key
    return {
        number: ShownRow(
            row_name(output, number, cells),
            {
                name: None if cells[name] is None else to_text(cells[name])[: LONGEST_CELL + 1]
                for name in columns
            },
        )
        for number, cells in output.rows(numbers, [*columns, key or "_status"]).items()
    }


def _prompt_columns(output: Output) -> list[str]:
    """Those that the model read, as far as the output kept them."""
    kept = list(dict.fromkeys(filter(None, map(output.kept, prompt_variables(output.work.job)))))
    return (kept or [name for name in output.input_columns if name != output.key])[:_INPUT_COLUMNS]
