"""How each field's answers are spread. Lists and structs are followed down to their values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from batchgen.io.duck import Session, literal
from batchgen.quality.report.charts import Bar, round_up

_BARS = 10
_DEPTH = 4
_LONGEST_LABEL = 120
_DAY = 86_400


@dataclass(frozen=True)
class Distribution:
    name: str
    summary: str
    total: int
    bars: list[Bar]


def distributions(
    db: Session, name: str, type_: pa.DataType, values: str, depth: int = 0
) -> Iterator[Distribution]:
    """`values` is a query for the column `v`, in which values are spelled as in `Spelling`."""
    valid = f"FROM ({values}) WHERE json_valid(v)"
    if pa.types.is_struct(type_) and depth < _DEPTH:
        for member in type_:
            pointer = literal("/" + member.name.replace("~", "~0").replace("/", "~1"))
            inner = f"SELECT json_extract_string(v, {pointer}) AS v {valid}"
            yield from distributions(db, f"{name}.{member.name}", member.type, inner, depth + 1)
    elif pa.types.is_list(type_) and depth < _DEPTH:
        items = f"SELECT unnest(json_extract_string(v, '$[*]')) AS v {valid}"
        yield from distributions(db, f"{name}[]", type_.value_type, items, depth + 1)
        yield _spread(db, f"{name}: length", pa.int64(), f"SELECT json_array_length(v)::VARCHAR AS v {valid}")
    else:
        yield _spread(db, name, type_, values)


def _spread(db: Session, name: str, type_: pa.DataType, values: str) -> Distribution:
    db.run(f"CREATE OR REPLACE TABLE counted AS SELECT v, count(*) AS times FROM ({values}) GROUP BY v")
    [(distinct, total, nulls)] = db.run(
        "SELECT count(v), coalesce(sum(times), 0), coalesce(sum(times) FILTER (v IS NULL), 0) FROM counted"
    )
    position = _position(type_)
    if position and distinct > _BARS:
        bars = _histogram(db, type_, position)
    else:
        order = position or "times DESC, v"
        query = f"SELECT left(v, {_LONGEST_LABEL}), times FROM counted WHERE v NOTNULL ORDER BY {order}"
        bars = [Bar(*row) for row in db.run(f"{query} LIMIT {_BARS}")]
    if others := total - nulls - sum(bar.count for bar in bars):
        bars.append(Bar(f"{distinct - len(bars):,} others" if not position else "others", others, "rest"))
    bars += [Bar(None, nulls, "rest")] if nulls else []
    return Distribution(name, f"{distinct:,} distinct value{'s' * (distinct != 1)}", total, bars)


def _position(type_: pa.DataType) -> str | None:
    """For a type with an order: the value as a number."""
    if pa.types.is_time(type_):
        return "epoch(try_cast(v AS TIME))"
    if pa.types.is_temporal(type_):
        return "epoch(try_cast(v AS TIMESTAMP))"
    is_number = pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_)
    return "try_cast(v AS DOUBLE)" if is_number else None


def _histogram(db: Session, type_: pa.DataType, position: str) -> list[Bar]:
    """One wild answer must not squeeze all the others into a bar, so the outer hundredths are set apart."""
    db.run(f"CREATE OR REPLACE TABLE placed AS SELECT {position} AS x, times FROM counted WHERE isfinite(x)")
    [(low, high)] = db.run(
        "SELECT min(x) FILTER (so_far > whole * 0.01), min(x) FILTER (so_far >= whole * 0.99) FROM"
        " (SELECT x, sum(times) OVER (ORDER BY x) AS so_far, sum(times) OVER () AS whole FROM placed)"
    )
    if low is None:
        return []
    span = high / _BARS - low / _BARS
    unit = 3600 if pa.types.is_time(type_) else _DAY if pa.types.is_temporal(type_) else 1
    is_whole = unit > 1 or pa.types.is_integer(type_)
    if pa.types.is_timestamp(type_) and span < _DAY / 2:
        unit = 3600
    width = unit * (math.ceil(round_up(span / unit)) if is_whole else round_up(span))
    first, last = math.floor(low / width), math.floor(high / width)
    counts = dict(
        db.run(
            "SELECT greatest(-1, least($3, floor(x / $1 + 1e-9) - $2))::INTEGER, sum(times)"
            " FROM placed GROUP BY 1",
            [float(width), float(first), last - first + 1],
        )
    )

    def edge(number: int) -> str:
        return _shown((first + number) * width, type_, unit)

    bars = [Bar(f"below {edge(0)}", counts[-1], "rest")] if -1 in counts else []
    bars += [Bar(f"from {edge(number)}", counts.get(number, 0)) for number in range(last - first + 1)]
    beyond = last - first + 1
    return bars + ([Bar(f"{edge(beyond)} or more", counts[beyond], "rest")] if beyond in counts else [])


def _shown(position: float, type_: pa.DataType, unit: int) -> str:
    if not pa.types.is_temporal(type_):
        grouping = "," if abs(position) >= 10_000 else ""  # a smaller number may be a year
        return format(position, grouping + ("d" if pa.types.is_integer(type_) else ".15g"))
    first, last = (each.replace(tzinfo=UTC) for each in (datetime.min, datetime(9999, 12, 31)))
    moment = first + min(timedelta(seconds=max(0, position - first.timestamp())), last - first)
    text = moment.isoformat(" ", "minutes")[:16]
    return text[11:] if pa.types.is_time(type_) else text[:10] if unit == _DAY else text
