"""Looks at a table's first rows, and guesses what its columns are for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from batchgen.errors import BadPicture
from batchgen.gold.floats import read_cells
from batchgen.gold.values import is_blank
from batchgen.io.batches import first_rows
from batchgen.io.sources.source import Source
from batchgen.pipeline.answer_columns import STATUS_COLUMNS
from batchgen.prompts.cells import to_text
from batchgen.tools.gold_schema import or_null, says_null, schema_for

ROWS = 20_000
_BYTES = 32 << 20
_MOST_TEXTS = 4
_LEAST_UNLABELLED = 50  # rows without gold at a table's end, to be taken for not labelled yet
_PICTURE_NAME = re.compile(r"(?!.*://).{1,500}\.(jpe?g|png|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
_GOLD = re.compile(r"gold[_ -](.+)", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class|category|sentiment|intent|topic|target|gold", re.IGNORECASE)
_KEY = re.compile(r"(?i:^(id|key|uuid|guid)$|[_ -](id|key|no|number)$)|[a-z]I[Dd]$")


@dataclass(frozen=True)
class GoldGuess:
    """A column that already holds answers, and so says what the job should ask for."""

    column: str
    field: str
    schema: dict[str, Any]
    nulls: int = 0  # how many of its cells are taken for the answer null


@dataclass(frozen=True)
class Profile:
    columns: list[str]
    texts: list[str]  # what the model should read
    longest: int  # characters in a row's texts, at most
    key: str | None
    targets: list[GoldGuess]
    labelled_rows: int  # of those that were read
    pictures: list[str] = field(default_factory=list)  # those of `texts` that hold or name pictures


def profile(source: Source, is_unique: Callable[[str], bool]) -> Profile:
    names, batches, size = source.schema.names, [], 0
    for batch in first_rows(source.batches(names), ROWS):
        batches.append(batch)
        if (size := size + batch.nbytes) > _BYTES:
            break
    cells = {name: [value for batch in batches for value in read_cells(batch[name])] for name in names}
    filled = {name: [v for v in values if not is_blank(v)] for name, values in cells.items()}
    usable = [name for name in names if name.lower() not in STATUS_COLUMNS]

    targets = [GoldGuess(n, found[1], schema_for(filled[n])) for n in usable if (found := _GOLD.fullmatch(n))]
    if not targets:
        labelled = [
            GoldGuess(name, name, schema_for(filled[name])) for name in usable if _LABEL.fullmatch(name)
        ]
        targets = [target for target in labelled if _holds_labels(target, filled[target.column])][:1]
    rest = [name for name in usable if name not in {target.column for target in targets}] or usable
    keys = (name for name in rest if _KEY.search(name) and 0 < len(filled[name]) == len(cells[name]))
    key = next(
        (name for name in keys if not source.schema.field(name).type.num_fields and is_unique(name)), None
    )

    pictures = [name for name in rest if _are_pictures(filled[name][:20])]
    others = [name for name in [n for n in rest if n != key] or rest if name not in pictures]
    texts = {name: [to_text(value) for value in filled[name]] for name in others}
    chosen, prose = _prose(texts)
    # Beside sentences, a file's name is seldom what the job is about.
    pictures = [name for name in pictures if not (prose and isinstance(filled[name][0], str))][:1]
    chosen = chosen if prose or not pictures else []
    longest = sum(max(map(len, texts[name]), default=0) for name in chosen)
    chosen = [*pictures, *chosen]
    rows = _labelled_rows([cells[each.column] for each in targets], [cells[name] for name in chosen])
    targets = [_with_nulls(each, [cells[each.column][row] for row in rows]) for each in targets]
    return Profile(names, chosen, longest, key, targets, len(rows), pictures)


def _are_pictures(cells: Sequence[object]) -> bool:
    """A few may be damaged."""
    return 2 * sum(map(_is_picture, cells)) > len(cells)


def _is_picture(cell: object) -> bool:
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        cell = cell["bytes"] or cell["path"]
    if not isinstance(cell, bytes):
        return isinstance(cell, str) and bool(_PICTURE_NAME.fullmatch(cell))
    from batchgen.prompts.picture_files import page_sizes

    try:
        return bool(page_sizes(cell))
    except BadPicture:
        return False


def _labelled_rows(golds: Sequence[list[Any]], texts: Sequence[list[Any]]) -> list[int]:
    """Not those with nothing to read, nor a long run without gold at the end, where labelling stopped."""
    has_gold = [not all(map(is_blank, row)) for row in zip(*golds, strict=True)]
    end = max((row + 1 for row, found in enumerate(has_gold) if found), default=0)
    # Sparse gold may end in a long run too, but not in one that is longer than all that comes before.
    is_unfinished = len(has_gold) - end >= max(end, _LEAST_UNLABELLED) or not end
    rows = range(end if is_unfinished else len(has_gold))
    return [row for row in rows if not all(column[row] is None for column in texts)]


def _with_nulls(target: GoldGuess, cells: Sequence[Any]) -> GoldGuess:
    nulls = sum(map(says_null, cells))
    return replace(target, schema=or_null(target.schema), nulls=nulls) if nulls else target


def _holds_labels(target: GoldGuess, values: Sequence[Any]) -> bool:
    """A column named `topic` may as well be the text to read, in which case no value repeats."""
    is_choice = "enum" in target.schema or "boolean" in target.schema.get("type", ())
    return is_choice and len(set(map(to_text, values))) < len(values)


def _prose(texts: dict[str, list[str]]) -> tuple[list[str], bool]:
    """The columns that hold sentences, or failing those a few that hold anything; and which it is."""

    def words(values: Sequence[str]) -> float:
        # Chinese, Japanese and Thai have no spaces between words.
        counts = [
            len(v.split()) + len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", v)) / 2 for v in values[:500]
        ]
        return sum(counts) / max(len(counts), 1)

    sizes = {name: words(values) for name, values in texts.items()}
    ranked = sorted(texts, key=lambda name: -sizes[name])
    prose = [name for name in ranked if sizes[name] >= 3]
    chosen = prose or [name for name in ranked if sizes[name]] or ranked
    return [name for name in texts if name in chosen[:_MOST_TEXTS]], bool(prose)
