"""Watches the soak's processes for growth, and for more memory than their budgets.

The first third of the run is a warm-up. A gauge is flat if its peak in the last third is hardly
above its peak before. A run of a minute or two may still be warming up at its end.
"""

import argparse
import json
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import soak_heap
from process_memory import kibibytes
from soak_nodes import Nodes

from finback.planner.options import Options

MIB = 2**20
MEMORY_SLACK = 32, 0.01  # MiB, and a share of the earlier peak
COUNT_SLACK = 8  # threads or descriptors, beside one for each client


def process_gauges(pid: int) -> dict[str, float]:
    """Mapped weights come and go with the page cache, so they are left out if Linux can."""
    sizes = kibibytes(pid)
    kinds = ("RssAnon", "RssShmem") if "RssAnon" in sizes else ("VmRSS",)
    return {
        "MiB": sum(sizes.get(kind, 0) for kind in kinds) / 1024,
        "threads": len(list(Path(f"/proc/{pid}/task").iterdir())),
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


def nvidia_smi(query: str) -> list[list[str]]:
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return [line.split(", ") for line in lines]


def gpu_gauges(pids: set[int]) -> dict[str, float]:
    """What these processes hold on each GPU, or all its use if a container hides their ids."""
    if not shutil.which("nvidia-smi"):
        return {}
    cards = nvidia_smi("--query-gpu=uuid,memory.used")
    ours: Counter[str] = Counter()
    for card, pid, used in nvidia_smi("--query-compute-apps=gpu_uuid,pid,used_memory"):
        if pid in map(str, pids) and used.isdecimal():
            ours[card] += int(used)
    return {
        f"gpu{number} MiB": ours[card] if ours else int(used)
        for number, (card, used) in enumerate(cards)
        if ours or used.isdecimal()
    }


class Memory:
    """The readings of all gauges, which are also written to `file`, as a line of JSON each."""

    def __init__(self, args: argparse.Namespace, nodes: Nodes, file: Path) -> None:
        self._nodes, self._file = nodes, file
        self._count_slack = COUNT_SLACK + args.clients + args.agents
        self._budgets = Options(gpu_vram=args.gpu_vram, host_ram=args.host_ram)
        self._readings: list[dict[str, float]] = []
        self._resident = 0.0  # the most MiB of any process, with its load and its mapped weights
        self._at_rest: list[str] = []

    def measure(self) -> None:
        gauges = gpu_gauges({pid for node in self._nodes.all for pid in (node.pid, *node.ranks())})
        for node in self._nodes.all:
            for rank, pid in enumerate([node.pid, *node.ranks()]):
                name = f"{node.name} rank {rank}" if rank else node.name
                with suppress(OSError):  # a fault has just ended it
                    gauges |= {f"{name} {unit}": n for unit, n in process_gauges(pid).items()}
                    sizes = kibibytes(pid)
                    peak = sizes.get("VmHWM", sizes.get("VmRSS", 0)) / 1024
                    self._resident = max(self._resident, peak)
        with suppress(OSError, EOFError):
            heap = soak_heap.read(self._nodes.server.heap)
            gauges |= {f"server, {unit}": n for unit, n in heap.items()}
        self._readings.append(gauges)
        with self._file.open("a") as file:
            print(json.dumps(gauges), file=file)

    def measure_at_rest(self) -> None:
        """Find how much of the idle server's memory is free pages, which `malloc` gives back."""
        server = self._nodes.server
        before = process_gauges(server.pid)["MiB"]
        with suppress(OSError, EOFError):
            soak_heap.read(server.heap, trim=True)
            after = process_gauges(server.pid)["MiB"]
            self._at_rest = [f"the idle server: {before:.1f} MiB, and {after:.1f} once trimmed"]

    def problems(self) -> list[str]:
        found = []
        for name, (*earlier, last) in self._peaks().items():
            slack = MEMORY_SLACK[0] + MEMORY_SLACK[1] * max(earlier)
            if name.endswith(("threads", "descriptors")):
                slack = self._count_slack
            # What `malloc` keeps free counts in the process's size, as far as it is resident.
            if max(earlier) and not name.endswith("free") and last > max(earlier) + slack:
                found.append(f"{name} grew from {max(earlier):.0f} to {last:.0f}.")
        for name, peak, budget in self._against_budgets():
            if peak > budget:
                found.append(f"{name} reached {peak:.0f} MiB, and {budget:.0f} are allowed.")
        return found

    def report(self) -> str:
        lines = ["peaks in each third:"]
        for name, peaks in self._peaks().items():
            lines.append(f"{name:>38}" + "".join(f"{peak:9.1f}" for peak in peaks))
        for name, peak, budget in self._against_budgets():
            lines.append(f"{name}: {peak / 1024:.2f} GiB at most, of {budget / 1024:.2f}")
        return "\n".join(lines + self._at_rest)

    def _peaks(self) -> dict[str, list[float]]:
        peaks: dict[str, list[float]] = {}
        for number, gauges in enumerate(self._readings):
            third = 3 * number // len(self._readings)
            for name, value in gauges.items():
                thirds = peaks.setdefault(name, [0.0] * 3)
                thirds[third] = max(thirds[third], value)
        return peaks

    def _against_budgets(self) -> list[tuple[str, float, float]]:
        """Each peak that a flag limits, with its limit, in MiB. Workers may share a GPU."""
        rows, limits = [], self._budgets.gpu_limits
        if self._budgets.host_limit:
            rows.append(("resident memory", self._resident, self._budgets.host_limit / MIB))
        if limits and None not in limits and not self._nodes.workers:
            gpus = {name: peaks for name, peaks in self._peaks().items() if name.startswith("gpu")}
            rows += [(name.split()[0], max(p), max(limits) / MIB) for name, p in gpus.items()]
        return rows
