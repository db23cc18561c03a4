"""Plain text for a terminal."""

from collections.abc import Mapping


def aligned(values: Mapping[str, object], indent: int = 0) -> str:
    width = max(map(len, values), default=0)
    return "\n".join(f"{' ' * indent}{name:<{width}}  {value}" for name, value in values.items())


def show_bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:,.1f} kB"
