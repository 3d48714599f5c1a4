"""Tensor splits, and the processes of their ranks."""

from pathlib import Path

import finback


def load_split(model, ranks, stages=1, device="cpu", **options):
    return finback.load(model, devices=[device] * ranks * stages, tensor_parallel=ranks, **options)


def followers_of(pid):
    """The ids of the followers that a process has started."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == pid and b"tensor_parallel.follower" in (process / "cmdline").read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return sorted(found)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
