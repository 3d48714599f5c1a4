"""Finds how much of the host's memory and how many cores this process could take."""

import os
import re
from pathlib import Path

from finback.core import cgroups
from finback.core.files import text_or_empty

ROOT = Path("/")  # below which Linux describes the machine


def available_bytes() -> int:
    """Return the RAM that Linux could give this process without swapping, page cache included.

    The limits of cgroups count. On other systems the result is all of the RAM.
    """
    if match := re.search(r"MemAvailable: *(\d+) kB", text_or_empty(ROOT / "proc/meminfo")):
        return min([int(match[1]) * 1024, *cgroups.memory_rooms(ROOT)])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def bytes_held_in_ram(file: Path) -> int:
    """Return a file's size if it lies in tmpfs, or else 0.

    Such a file has taken its memory already, so `available_bytes` leaves that out.
    """
    status = file.stat()
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    mount = rf"^\d+ \d+ {device} .* - (?:tmpfs|ramfs) "
    in_ram = re.search(mount, text_or_empty(ROOT / "proc/self/mountinfo"), re.MULTILINE)
    return status.st_size if in_ram else 0


def cores() -> int:
    """Return the number of cores that this process may keep busy. A core's threads count as one."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cpus = os.sched_getaffinity(0)
    allowed = {text_or_empty(ROOT / siblings.format(cpu)) or cpu for cpu in cpus}
    return min([len(allowed), *cgroups.cpu_quotas(ROOT)])
