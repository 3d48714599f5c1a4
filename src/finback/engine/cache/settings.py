"""The prefix cache's settings. An engine that is given none has no prefix cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DiskSettings:
    """Where the disk tier is, how large it may grow, and which files fit this model."""

    folder: Path
    budget_bytes: int  # covers all segments in the folder, other models' too
    # For each layer in order: a digest of everything that decides the bytes of its KV cache.
    layer_keys: tuple[str, ...]
    # Each layer's sizes. A file with others must not reach a stage, where it would fail the step.
    page_bytes: Mapping[int, int]
    snapshot_bytes: Mapping[int, int]


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """The budgets of the prefix cache's tiers outside the page pool."""

    host_bytes: int  # the budget for saved KV cache in this process's memory
    disk: DiskSettings | None = None
