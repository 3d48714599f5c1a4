"""Where each layer runs, as plain data."""

from dataclasses import dataclass
from typing import Literal

Backend = Literal["reference", "triton"]


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The sizes that the engine schedules within and every stage allocates for."""

    ctx: int  # the longest sequence
    chunk: int  # most tokens in a step
    slots: int  # most sequences running at once
    pages: int  # in the pool that all sequences share; holds at least `ctx` tokens


@dataclass(frozen=True, kw_only=True)
class StagePlacement:
    device: str  # as torch spells it: "cpu", or "cuda:N" for either vendor
    layers: range
    embedding: bool
    head: bool
    backend: Backend
    bytes: int  # weights, state and scratch
    budget: int


@dataclass(frozen=True, kw_only=True)
class Placement:
    stages: tuple[StagePlacement, ...]
    capacity: Capacity
    reason: str
