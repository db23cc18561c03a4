"""Lengths of time as people type and read them."""

import re

from batchgen.errors import JobError

_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(sec|min|[smhd])\s*"


def parse_duration(text: str) -> float:
    """Seconds, from text such as `90m`, `1h30m`, `1.5h` or a bare `45`."""
    tidy = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", tidy):
        return float(tidy)
    if not re.fullmatch(f"({_PART})+", tidy):
        raise JobError(f"`{text}` is not a length of time. Write it like 45s, 90m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, tidy))


def show_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
