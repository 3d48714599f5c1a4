"""Each slot's pages, kept on the device so that a step uploads only what changed."""

import numpy as np
import torch

from finback.core.batch import Batch, pages_for
from finback.core.placement import Capacity
from finback.stage.runner.inputs import send


class PageTable:
    """The page table, which vLLM calls the block table: i32 [slots, pages of a full context]."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        shape = (capacity.slots, pages_for(capacity.ctx))
        self.entries = torch.zeros(shape, dtype=torch.int32, device=device)
        self._pages = capacity.pages
        self._uploaded: list[tuple[int, ...]] = [()] * capacity.slots

    def update(self, batch: Batch) -> None:
        for span in batch:
            if span.pages is self._uploaded[span.slot]:
                continue
            pages = span.pages[: self.entries.shape[1]]
            if not 0 <= min(pages) <= max(pages) < self._pages:
                raise ValueError(f"slot {span.slot} names a page outside the pool")
            send(np.array(pages, np.int32), self.entries[span.slot, : len(pages)])
            self._uploaded[span.slot] = span.pages
