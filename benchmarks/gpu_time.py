"""How long a GPU was busy, from the driver's own record of its kernels and copies.

Nothing here asks the engine, and the record covers every thread and CUDA stream of the process.
A kernel counts as busy for as long as it runs, even while it waits for another or for the host.
Tracing slows launches, and may go on doing so once it has ended. So trace last, and only once.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Interval = tuple[float, float]  # from one reading of `perf_counter` to another


@dataclass
class Trace:
    """The intervals in which a device ran something, in the order of their starts."""

    intervals: list[Interval] = field(default_factory=list)

    def busy_seconds(self, timespan: Interval) -> float:
        """The time within `timespan` that any interval covers. Overlaps count once."""
        reached, end = timespan
        busy = 0.0
        for start, stop in self.intervals:
            start, stop = max(start, reached), min(stop, end)
            if stop > start:
                busy += stop - start
                reached = stop
        return busy

    def shares(self, timespans: list[Interval], untraced_s: float) -> dict[str, float | None]:
        """Compare the busy time in like timespans with their length, and with an untraced one's.

        Tracing slows the host most, so `busy_traced` errs low. It lengthens kernels a little, so
        `busy` errs high. Both are None if nothing was traced, as without a GPU.
        """
        traced_s = median(end - start for start, end in timespans)
        busy_s = median(map(self.busy_seconds, timespans)) if self.intervals else math.nan
        figures = {
            "traced_ms": 1000 * traced_s,
            "gpu_ms": 1000 * busy_s,
            "busy": busy_s / untraced_s,
            "busy_traced": busy_s / traced_s,
        }
        return {key: None if math.isnan(value) else value for key, value in figures.items()}


@contextmanager
def tracing() -> Iterator[Trace]:
    """Yield a trace that is filled when the block ends.

    Without a GPU it holds this thread's torch operations, which lets the clocks be tested.
    """
    trace, on_gpu = Trace(), torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as run:
        offset_ns = time.time_ns() - time.perf_counter_ns()  # events bear the time of day
        yield trace
    device = DeviceType.CUDA if on_gpu else DeviceType.CPU
    # The profiler's own list of events takes seconds to build.
    trace.intervals = sorted(
        ((event.start_ns() - offset_ns) / 1e9, (event.end_ns() - offset_ns) / 1e9)
        for event in run.profiler.kineto_results.events()
        if event.device_type() == device and not event.is_user_annotation()
    )
