"""Parses `--layers`, and finds the layers that a cluster's nodes leave uncovered."""

import re
from collections.abc import Iterable, Sequence

from finback.core.errors import OptionError
from finback.core.placement import LayerRange


def parse_layer_range(text: str, layers: int, *, coordinator: bool) -> LayerRange:
    """Parse `--layers FIRST:LAST` for a coordinator or a worker. LAST is included."""
    if not (match := re.fullmatch(r"([0-9]{1,6}):([0-9]{1,6}|output)", str(text).strip())):
        raise OptionError(f"--layers takes FIRST:LAST, such as 0:21 or 22:output, not {text!r}.")
    head = match[2] == "output"
    layer_range = LayerRange(int(match[1]), layers if head else int(match[2]) + 1, head)
    if not layer_range.start < layer_range.stop <= layers:
        raise OptionError(f"--layers {text} is no range of this model's layers, 0 to {layers - 1}.")
    if coordinator and layer_range.start > 0:
        raise OptionError(
            f"A coordinator's layers start at 0, unlike {text}. For a worker, use `finback worker`."
        )
    if coordinator and layer_range.stop == layers:
        raise OptionError(f"--layers {text} leaves nothing to a worker. Leave it out to run alone.")
    if not coordinator and layer_range.start == 0:
        raise OptionError(f"--layers {text} overlaps the coordinator's, which start at layer 0.")
    return layer_range


def gaps(layer_ranges: Iterable[LayerRange], layers: int) -> list[LayerRange]:
    """Return the ranges of layers that none of `layer_ranges` covers. Those must not overlap."""
    found, covered = [], 0
    for layer_range in sorted(layer_ranges, key=lambda layer_range: layer_range.start):
        if covered < layer_range.start:
            found.append(LayerRange(covered, layer_range.start, False))
        covered = layer_range.stop
    if covered < layers:
        found.append(LayerRange(covered, layers, True))
    return found


def portion(missing: Sequence[LayerRange], workers_to_come: int) -> LayerRange:
    """Choose the layers of a worker that names none: an even part of the first gap.

    `workers_to_come` counts this worker and all that have yet to join.
    """
    gap = missing[0]
    # Each of the later gaps needs a worker of its own.
    workers_for_gap = max(workers_to_come - (len(missing) - 1), 1)
    count = max(len(gap.layers) // workers_for_gap, 1)
    return LayerRange(gap.start, gap.start + count, gap.head and count == len(gap.layers))
