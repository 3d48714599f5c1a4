"""A sequence's KV cache outside the stages: what a span saves, and what a later one restores.

It is bytes, layer by layer, in a form that depends on neither the backend nor the placement. Each
array is C-contiguous and owns its memory, so dropping it frees its `nbytes`. Stages only read the
arrays of a restore, which may be read-only, and must not change until the step has a result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

STATE_FORMAT = 1
"""The version of the saved bytes. Raise it if their layout or their computed values change."""

Bytes = NDArray[np.uint8]
ByLayer = Mapping[int, Bytes]


@dataclass(frozen=True, eq=False)
class SavedKV:
    """The KV cache of one stretch `(start, end)` of `Span.saves`. Both parts have every layer."""

    pages: ByLayer  # [(end - start) / PAGE_TOKENS, bytes]; either size may be 0
    snapshot: ByLayer  # [bytes]: the window and the compressors' tails at `end`


@dataclass(frozen=True, eq=False)
class PageContents:
    """Saved pages, and the pages of the pool to copy them into."""

    pages: Sequence[int]  # the pool's pages to overwrite
    layers: ByLayer  # [len(pages), bytes]: a `SavedKV.pages`, or a slice of it


@dataclass(frozen=True, eq=False)
class Restore:
    """Saved KV cache that is written back before any token of the step runs.

    Each stage takes its own layers' part.
    """

    contents: Sequence[PageContents] = ()
    snapshot: ByLayer | None = None  # saved at the span's start; goes into its slot
