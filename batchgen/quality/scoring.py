"""`batchgen eval`: scores a job's output against gold values."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from batchgen.gold.fields import AnswerField
from batchgen.io.duck import Session, connect
from batchgen.job.spec import Job
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.quality.baselines import commonest, no_better, same_answer, unscored_nulls
from batchgen.quality.cells import load_cells
from batchgen.quality.comparison import Comparison, compare
from batchgen.quality.gold import Gold, GoldOptions, ScoredField, find_gold
from batchgen.quality.intervals import share
from batchgen.quality.matching import count_rows
from batchgen.quality.recall import Found, count_found
from batchgen.quality.tables import Output
from batchgen.summary import Result

log = logging.getLogger(__name__)

THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_CONFUSIONS = 10
_LISTED_LABELS = 200
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Confusion:
    gold: str | None
    answer: str | None
    count: int


@dataclass(frozen=True)
class LabelScore:
    label: str | None
    support: int
    """How often it is the gold."""
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Threshold:
    """What is left when the cells below a confidence are set aside."""

    confidence: float
    kept: float
    accuracy: float | None


@dataclass(frozen=True)
class Score:
    cells: int
    correct: int
    unanswered: int
    """Cells of failed and skipped rows. They count as wrong."""
    accuracy: float
    interval: tuple[float, float]
    baseline: float
    """The accuracy of always giving each field's commonest gold."""
    precision: float | None
    """With `recall` and `f1`, only of fields that may be null or are lists. Their counts are added up."""
    recall: float | None
    f1: float | None
    auroc: float | None
    """The chance that a right cell has more confidence than a wrong one."""
    thresholds: list[Threshold]


@dataclass(frozen=True)
class FieldScore(Score):
    gold_column: str
    commonest_gold: str | None
    macro_f1: float | None
    """Only for a field that has labels, or is a set of them."""
    labels: list[LabelScore]
    confusions: list[Confusion]


@dataclass(frozen=True)
class Evaluation(Score, Result):
    """The result of `evaluate`."""

    rows: int
    scored_rows: int
    label_rows: int
    """Those whose `_source` is `label`. They are not scored."""
    fields: dict[str, FieldScore]
    notes: list[str]
    """About the gold, and how it was read."""
    warnings: list[str]
    """About the job: signs that it is worth less than its accuracy suggests."""
    output: str
    against: Comparison | None = None

    def commonest_confusions(self, most: int) -> list[tuple[str, Confusion]]:
        found = [(name, each) for name, field in self.fields.items() for each in field.confusions]
        return sorted(found, key=lambda pair: -pair[1].count)[:most]


def evaluate(job: Job, options: GoldOptions | None = None, *, against: Job | None = None) -> Evaluation:
    with inspect_workspace(job) as work, connect(work.state.scratch) as db:
        output = Output(work)
        gold = find_gold(db, output, options or GoldOptions())
        result = score(db, output, gold)
        if against is not None:
            with inspect_workspace(against) as other:
                is_same_job = other.job.name == job.name and other.job.base == job.base
                comparison = compare(db, output, gold, Output(other, check_job=not is_same_job))
            pairings = [
                f"`{ours}` is compared with the other job's `{theirs}`."
                for ours, theirs in comparison.paired_with.items()
            ]
            result = replace(result, against=comparison, notes=result.notes + pairings)
    for note in result.notes + result.warnings:
        log.warning("%s", note)
    return result


def score(db: Session, output: Output, gold: Gold) -> Evaluation:
    rows, label_rows, notes = load_cells(db, output, gold)
    fields, warnings, all_usual, all_found = {}, list[str](), 0, Found()
    for number, column in enumerate(gold.columns):
        field = column.field
        db.run(f"CREATE OR REPLACE VIEW own AS FROM cells WHERE field = {number}")
        (usual, usual_cells), found = commonest(db, "own", "gold"), count_found(db, "own", field)
        if not usual_cells:
            notes.append(f"`{column.name}` is empty, so `{field.name}` is not scored.")
            continue
        all_usual, all_found = all_usual + usual_cells, all_found + found
        labels = _label_scores(db, field) if field.labels else []
        fields[field.name] = own = FieldScore(
            **vars(_score(db, "own", usual_cells, found)),
            gold_column=column.name,
            commonest_gold=usual and usual[:_LONGEST_VALUE],
            macro_f1=sum(label.f1 for label in labels) / len(labels) if labels else None,
            labels=labels[:_LISTED_LABELS],
            confusions=_confusions(db),
        )
        warnings += no_better(field.name, own.accuracy, own.baseline, usual)
        warnings += same_answer(db, "own", field.name)
        notes += _doubts(db, column, labels)
        if pa.types.is_list(field.type):
            notes += _blank_lists(db, output, number, column.name)
        else:
            warnings += unscored_nulls(db, gold, number)
    [(scored,)] = db.run("SELECT count(DISTINCT n) FROM cells")
    notes += _mostly_null(db, scored)
    return Evaluation(
        **vars(_score(db, "cells", all_usual, all_found)),
        rows=rows,
        scored_rows=scored,
        label_rows=label_rows,
        fields=fields,
        notes=notes,
        warnings=warnings,
        output=output.name,
    )


def _score(db: Session, cells: str, usual: int, found: Found) -> Score:
    """`usual` of the cells have their field's commonest gold."""
    tally = db.run(
        "SELECT hits, size, count(*) FROM"
        f" (SELECT count_if(correct) AS hits, count(*) AS size FROM {cells} GROUP BY unit) GROUP BY ALL"
    )
    accuracy, low, high = share(tally)
    [(count, correct, unanswered, rated)] = db.run(
        f"SELECT count(*), count_if(correct), count_if(NOT answered), count(confidence) FROM {cells}"
    )
    auroc, thresholds = (_auroc(db, cells), _thresholds(db, cells, count)) if rated else (None, [])
    (precision, recall, f1), baseline = found.scores(), usual / count
    return Score(
        count, correct, unanswered, accuracy, (low, high), baseline, precision, recall, f1, auroc, thresholds
    )


def _thresholds(db: Session, cells: str, count: int) -> list[Threshold]:
    # Confidence may have been stored in 32 bits, where 0.9 is a little less than 0.9.
    kept = [f"coalesce(confidence, 0)::FLOAT >= {threshold}::FLOAT" for threshold in THRESHOLDS]
    [sums] = db.run(
        f"SELECT {', '.join(f'count_if({k}), count_if({k} AND correct)' for k in kept)} FROM {cells}"
    )
    return [
        Threshold(threshold, left / count, correct / left if left else None)
        for threshold, left, correct in zip(THRESHOLDS, sums[::2], sums[1::2], strict=True)
    ]


def _auroc(db: Session, cells: str) -> float | None:
    [(area,)] = db.run(
        "SELECT sum(hits * (misses_so_far - misses / 2)) / nullif(sum(hits) * sum(misses), 0) FROM ("
        " SELECT count_if(correct) AS hits, count_if(NOT correct) AS misses,"
        "  sum(count_if(NOT correct)) OVER (ORDER BY confidence) AS misses_so_far"
        f" FROM {cells} WHERE confidence NOTNULL GROUP BY confidence)"
    )
    return None if area is None else float(area)


def _confusions(db: Session) -> list[Confusion]:
    found = db.run(
        f"SELECT left(gold, {_LONGEST_VALUE}), left(answer, {_LONGEST_VALUE}), count(*) FROM own"
        f" WHERE answered AND NOT correct GROUP BY gold, answer ORDER BY 3 DESC, 1, 2 LIMIT {_CONFUSIONS}"
    )
    return [Confusion(*row) for row in found]


def _label_scores(db: Session, field: AnswerField) -> list[LabelScore]:
    """For each label that is a gold or an answer, the commonest first."""
    items = "[{0}]"
    if field.is_set:
        items = "CASE WHEN json_valid({0}) THEN json_extract_string({0}, '$[*]') ELSE [] END"
    wanted, given = items.format("gold"), f"CASE WHEN answered THEN {items.format('answer')} ELSE [] END"
    found = db.run(
        f"WITH pairs AS (SELECT {wanted} AS wanted, {given} AS given, correct, count(*) AS times"
        "  FROM own GROUP BY gold, answer, answered, correct),"
        " events AS (SELECT unnest(wanted) AS label, times AS support, 0 AS guesses, given, correct"
        "  FROM pairs UNION ALL SELECT unnest(given), 0, times, [], false FROM pairs)"
        " SELECT label, sum(support), sum(guesses),"
        "  coalesce(sum(support) FILTER (correct OR list_contains(given, label)), 0)"
        " FROM events GROUP BY label ORDER BY 2 DESC, 1"
    )
    return [
        LabelScore(
            label, support, hits / max(guesses, 1), hits / max(support, 1), 2 * hits / (support + guesses)
        )
        for label, support, guesses, hits in found
    ]


def _blank_lists(db: Session, output: Output, number: int, column: str) -> Iterator[str]:
    """A blank cell may have been meant as the empty list."""
    [(count,)] = db.run(
        f"SELECT count(DISTINCT n // {output.samples}) FROM scored ANTI JOIN own USING (n) WHERE has{number}"
    )
    if count:
        have, are = ("has", "is") if count == 1 else ("have", "are")
        yield f"{count_rows(count)} {have} no `{column}` and {are} not scored. Write [] for none."


def _doubts(db: Session, source: ScoredField, labels: list[LabelScore]) -> Iterator[str]:
    """Signs that the gold does not mean what it is taken to mean."""
    field, column, spelling = source.field, source.name, source.spelling
    if field.is_set:
        spelling = replace(spelling, reader=spelling.reader.item, is_set=False)
    allowed = {None, *map(spelling.text, field.labels or ())}
    if strays := [each.label or "" for each in labels if each.support and each.label not in allowed]:
        loosely = replace(spelling, loose=True)
        near = any(loosely.text(stray) in map(loosely.text, field.labels or ()) for stray in strays[:20])
        yield (
            f"`{column}` has values that `{field.name}` can never take, such as {strays[0][:60]!r}. "
            + ("Pass --loose to ignore punctuation." if near else "They count as wrong.")
        )
    elif not field.labels and (form := _written_form(field.type)):
        pattern, advice = form
        [(odd,)] = db.run("SELECT min(gold) FROM own WHERE NOT regexp_matches(gold, ?)", [pattern])
        if odd is not None:
            yield f"`{column}` has values such as {odd[:60]!r}, which count as wrong. Write {advice}."
    [(empty, count)] = db.run("SELECT count(*) FILTER (gold = ''), count(*) FROM own")
    if empty > count / 2:
        yield (
            f"`{column}` is empty text in {empty:,} of {count:,} rows, which is taken to mean that the "
            "answer should be empty. If those rows are just not labelled, make them NULL."
        )


def _mostly_null(db: Session, rows: int) -> Iterator[str]:
    """Where every field may be null, a row that is not labelled looks like one with nothing to find."""
    [(labelled,)] = db.run("SELECT count(DISTINCT n) FROM cells WHERE gold NOTNULL")
    if labelled < rows / 2:
        yield (
            f"All the gold is NULL in {rows - labelled:,} of {rows:,} rows, which is taken to mean that the "
            "answer should be null. If those rows are just not labelled, pass --skip-null-gold."
        )


def _written_form(type_: pa.DataType) -> tuple[str, str] | None:
    """What a value looks like once it has been read as the type, and how to write one that can be."""
    if pa.types.is_time(type_):
        return r"^\d\d:\d\d:\d\d(\.\d+)?$", "times as HH:MM:SS"
    if pa.types.is_temporal(type_):
        return r"^\d{4}-\d\d-\d\d(T[\d:.]+Z)?$", "dates as YYYY-MM-DD"
    if pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_):
        return r"^-?[\d.]+(e[+-]\d+)?$", "numbers with a decimal point and no separators or units"
    return (r"^[\[{]", "them as JSON") if pa.types.is_nested(type_) else None
