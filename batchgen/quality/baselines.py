"""Signs that a job is worth less than its accuracy suggests."""

from collections.abc import Iterator

from batchgen.io.duck import Session
from batchgen.quality.gold import Gold
from batchgen.quality.matching import count_rows

NEARLY_ALL = 0.9
_FEWEST_ANSWERS = 5  # to speak of nearly all


def commonest(db: Session, cells: str, column: str, condition: str = "true") -> tuple[str | None, int]:
    """A value and its count. Empty text is null, as it is when they are compared."""
    found = db.run(
        f"SELECT nullif({column}, ''), count(*) FROM {cells} WHERE {condition}"
        " GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"
    )
    return (found[0][0], found[0][1]) if found else (None, 0)


def no_better(name: str, accuracy: float, baseline: float, usual: str | None) -> Iterator[str]:
    if accuracy <= baseline and accuracy < 1:
        yield (
            f"`{name}` is no better than the baseline: its accuracy is {accuracy:.3f}, and always answering "
            f"{_shown(usual)}, the commonest gold, would score {baseline:.3f}."
        )


def same_answer(db: Session, cells: str, name: str) -> Iterator[str]:
    """It is no fault where the gold is as uniform: the job must miss over half of the exceptions."""
    answer, same = commonest(db, cells, "answer", "answered")
    [(count, due)] = db.run(
        f"SELECT count(*), count(*) FILTER (nullif(gold, '') IS NOT DISTINCT FROM ?)"
        f" FROM {cells} WHERE answered",
        [answer],
    )
    if count >= _FEWEST_ANSWERS and same >= NEARLY_ALL * count and 2 * (count - same) < count - due:
        yield (
            f"`{name}` has the same answer, {_shown(answer)}, in {same:,} of {count:,} rows. "
            f"It is the gold in {due:,}."
        )


def unscored_nulls(db: Session, gold: Gold, number: int) -> Iterator[str]:
    """Leaving out the rows whose right answer is null flatters a field that can never give it."""
    column = gold.columns[number]
    if column.field.nullable or gold.options.skip_null:
        return
    [(count,)] = db.run(
        "SELECT count(DISTINCT unit) FROM cells WHERE gold NOTNULL"
        f" AND n IN (SELECT n FROM scored WHERE has{number} AND g{number} IS NULL)"
    )
    if count:
        yield (
            f"`{column.name}` is NULL in {count_rows(count)} with other gold. `{column.field.name}` cannot "
            "be null, so it is not scored there. If null is the right answer, allow it in the schema; "
            "if those cells are just not labelled, pass --skip-null-gold."
        )


def _shown(value: str | None) -> str:
    return "null" if value is None else repr(value[:60])
