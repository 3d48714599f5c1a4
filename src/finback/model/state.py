"""The tensors that hold every running sequence's state in one layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.placement import Capacity
from finback.model.layout import LayerLayout, PoolingLayout
from finback.ops.operands import PagedRows


@dataclass(frozen=True)
class PoolingState:
    values: Tensor  # f32 ring
    gates: Tensor  # f32 ring
    paged: PagedRows


@dataclass(frozen=True)
class LayerState:
    window: Tensor  # ring
    rows: PoolingState | None
    keys: PoolingState | None


def allocate_state(layout: LayerLayout, capacity: Capacity, device: torch.device) -> LayerState:
    """Nothing is cleared: no op uses a place that its sequence has not written."""

    def empty(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def pooling(part: PoolingLayout | None) -> PoolingState | None:
        if part is None:
            return None
        values, gates = (empty(capacity.slots, *part.ring, dtype=torch.float32) for _ in range(2))
        codes, exponents = (
            empty(capacity.pages, part.page_rows, size, dtype=torch.uint8) for size in part.row
        )
        return PoolingState(values, gates, PagedRows(codes, exponents, part.ratio))

    window_dtype = {2: torch.float16, 4: torch.float32}[layout.window_value_bytes]
    window = empty(capacity.slots, *layout.window, dtype=window_dtype)
    return LayerState(window, pooling(layout.rows), pooling(layout.keys))
