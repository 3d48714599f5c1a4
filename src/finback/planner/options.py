"""What a user may decide about a placement and a load, checked once."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import get_args

from finback.core.errors import OptionError
from finback.core.placement import BackendName, ColdExperts
from finback.core.user_input import parse_number, size_in_bytes, torch_spelling

DEFAULT_DISK_SPACE_MB = 32768  # for a prefix cache on disk

Gibibytes = float | str | None
"""A size. None and "auto" leave it to the planner."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Whatever is None is the planner's to choose. A list may also be one string with commas."""

    devices: Sequence[str] | None = None
    split: Sequence[float] | str | None = None
    gpu_vram: Gibibytes | Sequence[Gibibytes] = None  # one for all GPUs, or one for each
    host_ram: Gibibytes = None
    pinned_ram: Gibibytes = None
    cold_experts: ColdExperts | None = None
    prefix_cache: bool = True
    kv_ram: Gibibytes = None
    ctx: int | None = None
    chunk: int | None = None
    max_streams: int | None = None
    backend: BackendName | None = None
    roundings: bool = True

    def __post_init__(self) -> None:
        check_count("ctx", self.ctx, least=2)  # a prompt and an answer
        check_count("chunk", self.chunk, least=1)
        check_count("max_streams", self.max_streams, least=1)
        if self.backend not in (None, *get_args(BackendName)):
            choices = " or ".join(get_args(BackendName))
            raise OptionError(f"There is no backend {self.backend!r}. Choose {choices}.")
        if self.cold_experts not in (None, *get_args(ColdExperts)):
            raise OptionError(f"--cold-experts takes gpu or cpu, not {self.cold_experts!r}.")
        _ = self.gpu_limits, self.host_limit, self.pinned_limit  # reading them checks them
        if self.cache_limit is not None and not self.prefix_cache:
            raise OptionError("--kv-ram is for the prefix cache, which is turned off.")
        named, shares = self.named_devices, self.shares
        if shares and len(shares) != len(named):
            raise OptionError(
                f"--split needs one share for each of --devices, and has {len(shares)} for "
                f"{len(named)} ({', '.join(named) or 'none were named'})."
            )

    @property
    def named_devices(self) -> tuple[str, ...]:
        """The devices as torch spells them."""
        return tuple(torch_spelling(str(name)) for name in _listed(self.devices))

    @property
    def shares(self) -> tuple[Fraction, ...]:
        return tuple(_share(share) for share in _listed(self.split))

    @property
    def gpu_limits(self) -> tuple[int | None, ...]:
        return tuple(_limit("--gpu-vram", size) for size in _listed(self.gpu_vram))

    @property
    def host_limit(self) -> int | None:
        return _limit("--host-ram", self.host_ram)

    @property
    def pinned_limit(self) -> int | None:
        return _limit("--pinned-ram", self.pinned_ram)

    @property
    def cache_limit(self) -> int | None:
        return _limit("--kv-ram", self.kv_ram)


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    """Adds those that no node tells another. Both `load` and `finback plan` are checked here."""

    kv_disk_dir: str | os.PathLike[str] | None = None
    kv_disk_space_mb: int | None = None
    speculation: bool | None = None
    draft: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("kv_disk_space_mb", self.kv_disk_space_mb, least=1)
        if self.kv_disk_space_mb is not None and self.kv_disk_dir is None:
            raise OptionError("--kv-disk-space-mb needs --kv-disk-dir.")
        if self.kv_disk_dir is not None and not self.prefix_cache:
            raise OptionError("--kv-disk-dir is for the prefix cache, which is turned off.")
        if self.draft is not None and self.speculation is False:
            raise OptionError("--draft is for speculation, which is turned off.")


def _limit(flag: str, value: object) -> int | None:
    automatic = value is None or str(value).strip().lower() == "auto"
    return None if automatic else size_in_bytes(flag, value)


def _share(value: object) -> Fraction:
    if not 0 < (share := parse_number(value)) < math.inf:
        raise OptionError(f"--split takes numbers above 0, such as 22,21, not {value!r}.")
    return Fraction(str(share))  # the decimal that was written, so that a half rounds as one


def _listed(value: object) -> Sequence[object]:
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, Sequence):
        return value
    return () if value is None else (value,)


def check_count(name: str, value: object, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")
