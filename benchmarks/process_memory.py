"""A process's memory, as Linux counts it."""

import re
from pathlib import Path


def kibibytes(pid: int) -> dict[str, int]:
    """Every size in the process's status, such as `VmRSS` and its peak, `VmHWM`."""
    status = Path(f"/proc/{pid}/status").read_text()
    return {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
