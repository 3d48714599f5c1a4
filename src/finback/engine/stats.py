"""What the engine is doing, as plain numbers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    running: int
    waiting: int
    slots: int
    used_slots: int
    pages: int
    used_pages: int

    # Totals since the engine started
    prefilled_tokens: int
    sampled_tokens: int
    preemptions: int
