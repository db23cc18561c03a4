"""`eval --against`: whether one job is really better than another on the same rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from batchgen.errors import JobError
from batchgen.gold.fields import AnswerField
from batchgen.io.duck import Session
from batchgen.quality.cells import equal
from batchgen.quality.gold import Gold
from batchgen.quality.intervals import LEVEL, chance_of_gap, difference
from batchgen.quality.tables import Output


@dataclass(frozen=True)
class Gap:
    """The other job, as seen from this one, on the cells that both have."""

    cells: int
    accuracy: float
    other_accuracy: float
    difference: float
    """The other's accuracy less this one's."""
    interval: tuple[float, float]
    only_this_right: int
    only_other_right: int
    p_value: float
    better: Literal["this", "other", "unclear"]


@dataclass(frozen=True)
class Comparison(Gap):
    rows: int
    fields: dict[str, Gap]
    output: str
    paired_with: dict[str, str]
    """The other's field, for each of this job's that it has under another name."""


def compare(db: Session, output: Output, gold: Gold, other: Output) -> Comparison:
    """The view `cells` holds this job's answers. Both are scored on its gold, where neither has a label."""
    if other.name == output.name:
        raise JobError(f"Both jobs write to {output.name}. Give one another `output`, and run it.")
    pairs = {n: match for n, field in enumerate(gold.fields) if (match := _counterpart(field, output, other))}
    if not pairs:
        names = ", ".join(field.name for field in gold.fields)
        raise JobError(f"--against: {other.name} has none of the scored fields ({names}).")
    if other.samples != output.samples:
        raise JobError("--against: the two jobs have different `samples`, so their rows do not pair up.")
    # Spelled as this job's fields, so that the other's 3 equals a gold "3", and its true a gold "yes".
    rows = other.copy_answers(db, "other", [(match, gold.columns[n].spelling) for n, match in pairs.items()])
    condition = _pairing(output, other, rows)
    db.run(
        f"CREATE TABLE theirs AS SELECT other.* REPLACE (scored.n AS n) FROM scored JOIN other ON {condition}"
        " WHERE NOT other.is_label"
    )
    selects = [
        f"SELECT unit, n, field, correct AS ours, ok{m} AND {equal(f'a{m}', 'gold')} AS theirs"
        f" FROM cells JOIN theirs USING (n) WHERE field = {n}"
        for m, n in enumerate(pairs)
    ]
    db.run(f"CREATE TABLE paired AS {' UNION ALL '.join(selects)}")
    [(common, scored)] = db.run("SELECT count(DISTINCT n), list(DISTINCT field) FROM paired")
    if not common:
        raise JobError(
            f"--against: {other.name} has none of the rows that have gold, or has them only as labels. "
            "Run both on the same input."
        )
    fields = {gold.fields[n].name: _gap(db, f"field = {n}") for n in sorted(scored)}
    renamed = {
        gold.fields[n].name: match.name for n, match in pairs.items() if gold.fields[n].name != match.name
    }
    return Comparison(
        **vars(_gap(db, "true")), rows=common, fields=fields, output=other.name, paired_with=renamed
    )


def _counterpart(field: AnswerField, output: Output, other: Output) -> AnswerField | None:
    same = [
        each for each in other.fields if (each.question, each.own_name) == (field.question, field.own_name)
    ]
    alike = [each for each in other.fields if {each.own_name, each.question} & {_telling_name(field)}]
    # A lone `result` has no name to go by.
    is_unnamed = "result" in map(_telling_name, [field, *other.fields])
    lone = other.fields if len(output.fields) == 1 and is_unnamed else []
    return next((found[0] for found in (same, alike, lone) if len(found) == 1), None)


def _telling_name(field: AnswerField) -> str:
    return field.question if field.question and field.own_name == "result" else field.own_name


def _pairing(output: Output, other: Output, other_rows: int) -> str:
    if output.key and other.key:
        return f"scored.key = other.key AND scored.n % {output.samples} = other.n % {output.samples}"
    is_trial = any(each.metadata.get("limit") is not None for each in (output, other))
    rows = sum(batch.num_rows for batch in output.source.batches([]))
    if rows != other_rows and not is_trial:
        raise JobError(
            f"--against: {output.name} has {rows:,} rows and {other.name} has {other_rows:,}, so they cannot "
            "be matched by position. Give both jobs a `key`."
        )
    return "scored.n = other.n"


def _gap(db: Session, condition: str) -> Gap:
    [(cells, ours, theirs, only_ours, only_theirs)] = db.run(
        "SELECT count(*), count_if(ours), count_if(theirs), count_if(ours > theirs), count_if(theirs > ours)"
        f" FROM paired WHERE {condition}"
    )
    tally = db.run(
        "SELECT gap, size, count(*) FROM (SELECT count_if(theirs) - count_if(ours) AS gap, count(*) AS size"
        f" FROM paired WHERE {condition} GROUP BY unit) GROUP BY ALL ORDER BY ALL"
    )
    rows_by_gap: Counter[int] = Counter()
    for gap, _, rows in tally:
        rows_by_gap[gap] += rows
    mean, low, high = difference(tally)
    p_value = chance_of_gap(rows_by_gap)
    better: Literal["this", "other", "unclear"] = "unclear"
    if p_value < 1 - LEVEL:
        better = "other" if mean > 0 else "this"
    return Gap(
        cells, ours / cells, theirs / cells, mean, (low, high), only_ours, only_theirs, p_value, better
    )
