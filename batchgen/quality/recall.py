"""Precision and recall: how well a job finds what is there, where an answer may be null or is a list."""

from dataclasses import dataclass

import pyarrow as pa

from batchgen.gold.fields import AnswerField
from batchgen.io.duck import Session


@dataclass(frozen=True)
class Found:
    """Counts of values that are not null, and of lists' items. A wrong one is both given and missed."""

    right: int = 0
    given: int = 0
    wanted: int = 0

    def __add__(self, other: "Found") -> "Found":
        return Found(self.right + other.right, self.given + other.given, self.wanted + other.wanted)

    def scores(self) -> tuple[float, float, float] | tuple[None, None, None]:
        """Precision, recall and F1. There are none when nothing was either given or wanted."""
        if not (both := self.given + self.wanted):
            return None, None, None
        return self.right / max(self.given, 1), self.right / max(self.wanted, 1), 2 * self.right / both


def count_found(db: Session, cells: str, field: AnswerField) -> Found:
    """A list's items match in any order, each at most once."""
    if pa.types.is_list(field.type):
        [counts] = db.run(
            "SELECT sum(least(given, wanted)), sum(given), sum(wanted) FROM ("
            " SELECT sum(given) AS given, sum(wanted) AS wanted FROM ("
            f"  SELECT n, unnest({_items('answer')}) AS item, 1 AS given, 0 AS wanted"
            f"  FROM {cells} WHERE answered"
            f"  UNION ALL SELECT n, unnest({_items('gold')}), 0, 1 FROM {cells}"
            " ) GROUP BY n, item)"
        )
    elif field.nullable:
        [counts] = db.run(
            "SELECT count_if(correct AND gold <> ''), count_if(answered AND answer <> ''),"
            f" count_if(gold <> '') FROM {cells}"
        )
    else:
        return Found()
    return Found(*(count or 0 for count in counts))


def _items(column: str) -> str:
    """As SQL. Gold that could not be read as a list is one item, which no answer has."""
    return (
        f"CASE WHEN starts_with({column}, '[') AND json_valid({column})"
        f" THEN json_extract({column}, '$[*]')::VARCHAR[] WHEN {column} NOTNULL THEN [{column}] END"
    )
