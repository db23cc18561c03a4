"""Plain text for a terminal."""

from collections.abc import Mapping, Sequence


def aligned(values: Mapping[str, object], indent: int = 0) -> str:
    return columns([(name, str(value)) for name, value in values.items()], "<<", indent)


def columns(rows: Sequence[Sequence[str]], sides: str, indent: int = 0) -> str:
    """A table. `sides` has < or > for each column."""
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True))
        for row in rows
    )
    return "\n".join(" " * indent + line.rstrip() for line in lines)


def show_bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:,.1f} kB"


def one_line(text: str | None, width: int) -> str:
    flat = "NULL" if text is None else " ".join(text.split())
    return flat if len(flat) <= width else flat[: width - 3] + "..."
