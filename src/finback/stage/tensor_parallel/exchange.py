"""The collectives of a tensor split, over NCCL or RCCL between GPUs and Gloo between CPUs.

The library only moves bytes. finback adds the ranks' parts itself, in the order of the ranks, so
the bits depend on neither the step's size nor the algorithm that NCCL picks for a machine.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.core.errors import DeviceError, EngineError
from finback.core.placement import Shard
from finback.ops.interface import Ops

ABORT_SECONDS = 5.0

_FOREVER = timedelta(days=7)  # the leader judges who is late, so nobody else needs a deadline
_GLOO_LIMIT = timedelta(seconds=60)  # ends a transfer that an abort has left behind
_POLL = timedelta(seconds=0.25)

_NCCL_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",  # the ranks share a machine, so none listens beyond it
    "NCCL_IB_DISABLE": "1",
    "NCCL_GRAPH_REGISTER": "0",  # a graph's scratch is not worth mapping into the other ranks
    # Left on, these would end the process before it could tell its clients which rank was lost.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class Exchange:
    """The `Ranks` of a stage, as one process group. Its methods expect the lane to be current.

    On a GPU they only queue work, which a CUDA graph can capture.
    """

    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.shard = shard
        self.device = device
        self.waiting = False  # whether a CPU is inside a collective
        self._group: Any = None

    @property
    def library(self) -> str:
        if self.device.type == "cpu":
            return "Gloo"
        return "RCCL" if torch.version.hip else "NCCL"

    def connect(self, folder: Path) -> None:
        """Meet the other ranks, through a file in a folder that all of them were given."""
        store = c10d.FileStore(str(folder / "store"), self.shard.ranks)
        make = _gloo_group if self.device.type == "cpu" else _nccl_group
        self._group = make(store, self.shard)

    def all_reduce(self, ops: Ops, outputs: tuple[Tensor, ...], /) -> tuple[Tensor, ...]:
        part: Tensor = reduce(torch.add, outputs)
        ranks = self.shard.ranks
        if len(part) <= MAX_GRAPH_TOKENS or ranks == 2 or part.shape[-1] % ranks:
            total = ops.sum_parts(self.gather(part).view(1, ranks, -1))
        else:  # Each rank sums a slice. That takes two collectives, but far fewer bytes.
            total = self.gather(ops.sum_parts(self.all_to_all(part.view(ranks, -1))[None]))
        return (total.view_as(part),)

    def all_gather(self, columns: Tensor, /) -> Tensor:
        return self.gather(columns).transpose(0, 1).flatten(1)

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, as [ranks, ...]."""
        parts = part.new_empty(self.shard.ranks, *part.shape)
        self._run("_allgather_base", c10d.AllgatherOptions(), parts.view(-1), part.reshape(-1))
        return parts

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Send row r of [ranks, n] to rank r, and return the rows that came, by their sender."""
        received = torch.empty_like(rows)
        self._run("alltoall_base", c10d.AllToAllOptions(), received, rows, [], [])
        return received

    def broadcast(self, values: Tensor) -> Tensor:
        """Overwrite each follower's `values` with the leader's, and return them."""
        self._run("broadcast", c10d.BroadcastOptions(), [values])
        return values

    def abort(self) -> None:
        """End the group from any thread. What a GPU has queued then runs on to a junk result."""
        group, self._group = self._group, None
        if group is not None and self.device.type == "cuda":
            # NCCL releases its kernels at once, but returns only when no CUDA graph holds any.
            thread = threading.Thread(target=group.abort, name="finback-abort", daemon=True)
            thread.start()
            thread.join(ABORT_SECONDS)

    def _run(self, collective: str, options: Any, *operands: object) -> None:
        options.asyncOp = False  # NCCL then runs it on the current CUDA stream
        work = getattr(self._live_group(), collective)(*operands, options)
        if work is None:
            return
        # Gloo does not tell a transfer under way of its peer's death, so this looks for an abort.
        self.waiting = self.device.type == "cpu"
        while self.waiting and not work.is_completed():
            self._live_group()
            with suppress(RuntimeError):
                work.wait(_POLL)
        self.waiting = False
        work.wait()

    def _live_group(self) -> Any:
        if (group := self._group) is None:
            raise EngineError("The ranks of the tensor split are no longer connected.")
        return group


def follower_variables(devices: Sequence[str], rank: int) -> dict[str, str]:
    """The variables that a follower needs besides the leader's own."""
    # The reference backend's bits depend on the number of threads, which the ranks share.
    variables = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "OMP_WAIT_POLICY": "passive"}
    if devices[rank] in devices[:rank]:  # NCCL lets ranks share a card only as if on other hosts
        variables["NCCL_HOSTID"] = f"finback-rank-{rank}"
    return variables


def _gloo_group(store: c10d.Store, shard: Shard) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1", lazy_init=False)]
    options._timeout = _FOREVER if shard.rank else _GLOO_LIMIT
    options._threads = 1
    return gloo(store, shard.rank, shard.ranks, options)


def _nccl_group(store: c10d.Store, shard: Shard) -> Any:
    if not dist.is_nccl_available():
        raise DeviceError("--tensor-parallel needs NCCL or RCCL, which this build of torch lacks.")
    for name, value in _NCCL_DEFAULTS.items():
        os.environ.setdefault(name, value)
    nccl: Any = c10d.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _FOREVER
    return nccl(store, shard.rank, shard.ranks, options)
