"""Reads the limits that Linux's control groups put on this process, as in a container."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from finback.core.files import text_or_empty

# For each version of cgroups: its names for the limit, the usage, and the page cache within that.
_MEMORY_NAMES = (
    ("memory.max", "memory.current", r"^(?:in)?active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file"),
)
# For each version: the files that hold the CPU's quota and then its period.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def memory_rooms(root: Path = Path("/")) -> Iterator[int]:
    """Yield the bytes that are left under each limit. The page cache counts as left."""
    for folder in _groups("memory", root):
        for limit_file, usage_file, cache_key in _MEMORY_NAMES:
            limit = text_or_empty(folder / limit_file).strip()
            usage = text_or_empty(folder / usage_file).strip()
            if limit.isdecimal() and usage.isdecimal():
                statistics = text_or_empty(folder / "memory.stat")
                cache = re.findall(rf"{cache_key} (\d+)", statistics, re.MULTILINE)
                yield max(int(limit) - int(usage) + sum(map(int, cache)), 0)


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yield how many cores each quota lets the process keep busy, rounded up."""
    for folder in _groups("cpu", root):
        for names in _QUOTA_FILES:
            match " ".join(text_or_empty(folder / name) for name in names).split():
                case [quota, period] if quota.isdecimal():
                    yield math.ceil(int(quota) / int(period))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folder of this process's group and of each one above it, in either version."""
    membership = text_or_empty(root / "proc/self/cgroup")
    for line, mount in (("0:", ""), (rf"\d+:(?:\w+,)*{controller}(?:,\w+)*", controller)):
        if match := re.search(rf"^{line}:/(.*)", membership, re.MULTILINE):
            for group in (Path(match[1]), *Path(match[1]).parents):
                yield root / "sys/fs/cgroup" / mount / group
