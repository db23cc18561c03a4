"""Looks at a table's first rows, and guesses what its columns are for."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchgen.gold.printed import as_list
from batchgen.io.batches import first_rows
from batchgen.io.sources.source import Source
from batchgen.pipeline.answer_columns import STATUS_COLUMNS
from batchgen.prompts.cells import read_column, to_text
from batchgen.quality.spelling import Spelling

ROWS = 20_000
_BYTES = 32 << 20
_MOST_LABELS = 100
_MOST_TEXTS = 4
_GOLD = re.compile(r"gold[_ -](.+)", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class|category|sentiment|intent|topic|target|gold", re.IGNORECASE)
_KEY = re.compile(r"(?i:^(id|key|uuid|guid)$|[_ -](id|key|no|number)$)|[a-z]I[Dd]$")


@dataclass(frozen=True)
class Target:
    """A column that already holds answers, and so says what the job should ask for."""

    column: str
    field: str
    schema: dict[str, Any]


@dataclass(frozen=True)
class Profile:
    columns: list[str]
    texts: list[str]  # what the model should read
    longest: int  # characters in a row's texts, at most
    key: str | None
    targets: list[Target]


def profile(source: Source, is_unique: Callable[[str], bool]) -> Profile:
    names, batches, size = source.schema.names, [], 0
    for batch in first_rows(source.batches(names), ROWS):
        batches.append(batch)
        if (size := size + batch.nbytes) > _BYTES:
            break
    cells = {name: [value for batch in batches for value in read_column(batch[name])] for name in names}
    filled = {name: [v for v in values if v is not None and v != ""] for name, values in cells.items()}
    usable = [name for name in names if name.lower() not in STATUS_COLUMNS]

    targets = [Target(n, found[1], _schema(filled[n])) for n in usable if (found := _GOLD.fullmatch(n))]
    if not targets:
        labelled = [Target(name, name, _schema(filled[name])) for name in usable if _LABEL.fullmatch(name)]
        targets = [target for target in labelled if _holds_labels(target, filled[target.column])][:1]
    rest = [name for name in usable if name not in {target.column for target in targets}] or usable
    keys = (name for name in rest if _KEY.search(name) and 0 < len(filled[name]) == len(cells[name]))
    key = next(
        (name for name in keys if not source.schema.field(name).type.num_fields and is_unique(name)), None
    )

    texts = {
        name: [to_text(value) for value in filled[name]] for name in [n for n in rest if n != key] or rest
    }
    chosen = _prose(texts)
    longest = sum(max(map(len, texts[name]), default=0) for name in chosen)
    return Profile(names, chosen, longest, key, targets)


def _holds_labels(target: Target, values: Sequence[Any]) -> bool:
    """A column named `topic` may as well be the text to read, in which case no value repeats."""
    is_choice = "enum" in target.schema or target.schema.get("type") == "boolean"
    return is_choice and len(set(map(to_text, values))) < len(values)


def _prose(texts: dict[str, list[str]]) -> list[str]:
    """The columns that hold sentences; failing those, all that hold anything, up to a few."""

    def words(values: Sequence[str]) -> float:
        # Chinese, Japanese and Thai have no spaces between words.
        counts = [
            len(v.split()) + len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", v)) / 2 for v in values[:500]
        ]
        return sum(counts) / max(len(counts), 1)

    sizes = {name: words(values) for name, values in texts.items()}
    ranked = sorted(texts, key=lambda name: -sizes[name])
    chosen = (
        [name for name in ranked if sizes[name] >= 3] or [name for name in ranked if sizes[name]] or ranked
    )
    return [name for name in texts if name in chosen[:_MOST_TEXTS]]


def _schema(values: list[Any]) -> dict[str, Any]:
    """For answers like these, which in a CSV are all text."""
    if values and all(isinstance(v, list) or (isinstance(v, str) and v[0] + v[-1] == "[]") for v in values):
        lists = [as_list(value) for value in values]
        items = _schema([item for each in lists for item in each if item is not None])
        unique = {"uniqueItems": True} if "enum" in items else {}
        return {"type": "array", "items": items, "maxItems": max(2, *map(len, lists))} | unique
    texts = Counter(filter(None, map(Spelling.of_type(pa.string()).text, values)))

    def all_match(pattern: str) -> bool:
        return bool(texts) and all(re.fullmatch(pattern, text, re.IGNORECASE) for text in texts)

    are_labels = (
        1 < len(texts) <= min(_MOST_LABELS, max(texts.total() * 0.7, 2)) and max(map(len, texts)) <= 60
    )
    if all_match("true|false"):
        return {"type": "boolean"}
    if all_match(r"0|-?[1-9][0-9]{0,14}"):
        return {"enum": sorted(map(int, texts))} if are_labels and len(texts) <= 11 else {"type": "integer"}
    if all_match(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?") and not all_match("[0-9]+"):
        return {"type": "number"}
    if all_match(r"\d{4}-\d\d-\d\d"):
        return {"type": "string", "format": "date"}
    if are_labels:
        return {"enum": sorted(texts)}
    return {"type": "string", "maxLength": min(max([40, *map(len, texts)]) // 20 * 20 + 20, 400)}
