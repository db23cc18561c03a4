"""How much memory and how many cores this process may use, container limits included."""

import ctypes
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def free_memory(root: Path = ROOT) -> int:
    free = [int(psutil.virtual_memory().available)]
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file in (
            ("memory.max", "memory.current"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ):
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                reclaimable = sum(int(stat.get(name, 0)) for name in ("inactive_file", "active_file"))
                free.append(int(limit[0]) - int(usage[0]) + reclaimable)
    return max(0, min(free))


def release_freed_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use, until it is asked for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def core_limit(root: Path = ROOT) -> int | None:
    limits = []
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return min(limits, default=None)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, any of which may set the limit, in cgroup v1 and v2."""
    for entry in _words(root / "proc/self/cgroup"):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
