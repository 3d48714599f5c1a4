"""What a user may decide about a cluster, checked once. Imports no torch."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from finback.core.errors import OptionError

Address = tuple[str, int]
DEFAULT_ADDRESS: Address = ("127.0.0.1", 8100)
DEFAULT_GRACE_SECONDS = 120.0


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    layers: str | None = None
    listen: Address | None = None
    workers: int | None = None
    spawn_worker: Sequence[str | os.PathLike[str]] = ()
    secret_file: str | os.PathLike[str] | None = None
    worker_grace: float = DEFAULT_GRACE_SECONDS
    dist_activation_bits: int = 32

    def __post_init__(self) -> None:
        if self.listen:
            check_address("--listen", self.listen)
        least = max(len(self.spawn_worker), 1)
        if self.workers is not None and (type(self.workers) is not int or self.workers < least):
            raise OptionError(f"--workers must be {least} or more, not {self.workers!r}.")
        if not 0 <= self.worker_grace < math.inf:
            raise OptionError(f"--worker-grace must be 0 or more seconds, not {self.worker_grace}.")
        if self.dist_activation_bits not in (16, 32):
            raise OptionError("--dist-activation-bits must be 32 or 16.")

    @property
    def wanted(self) -> bool:
        return bool(self.layers is not None or self.listen or self.workers or self.spawn_worker)

    @property
    def address(self) -> Address:
        only_spawned = self.spawn_worker and self.worker_count == len(self.spawn_worker)
        return self.listen or (("127.0.0.1", 0) if only_spawned else DEFAULT_ADDRESS)

    @property
    def worker_count(self) -> int | None:
        """None for as many as it takes to cover the layers."""
        return self.workers or len(self.spawn_worker) or (None if self.layers else 1)


def check_address(flag: str, address: Sequence[object]) -> Address:
    match address:
        case (str(host), port) if host and str(port).isdecimal() and int(str(port)) < 65536:
            return host, int(str(port))
    raise OptionError(f"{flag} takes a host and a port from 0 to 65535, not {address!r}.")
