"""The measured wall time of decode steps, by their streams, their drafts and whether a drafter ran.

Rows alone would not do: a stream has a context of its own to read, and a draft shares one.
"""

from collections import deque
from dataclasses import dataclass, field
from statistics import median_low

SAMPLES = 5  # whose median counts, so that one stall changes nothing
LIFETIME = 512  # steps, after which a time is measured anew: it changes with depth and load

# Until it is measured, a step is assumed to cost what its rows and so many more would.
FIXED_COST_TOKENS = 3.0
DRAFTER_COST_TOKENS = 1.5

_Shape = tuple[int, int, bool]  # streams, drafts, proposing


@dataclass
class _Timing:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    seconds: float = 0.0
    step: int = 0


class StepCosts:
    def __init__(self) -> None:
        self._timings: dict[_Shape, _Timing] = {}
        self._steps = 0

    def record(self, num_seqs: int, drafts: int, proposing: bool, seconds: float) -> None:
        self._steps += 1
        shape = num_seqs, drafts, proposing
        timing = self._timings[shape] = self._fresh(shape) or _Timing()
        timing.samples.append(seconds)
        timing.seconds, timing.step = median_low(timing.samples), self._steps

    def knows(self, num_seqs: int) -> bool:
        """Whether a plain step of so many streams has been measured, to compare others with."""
        timing = self._fresh((num_seqs, 0, False))
        return timing is not None and len(timing.samples) > 1

    def relative(self, num_seqs: int, drafts: int, proposing: bool) -> float:
        """The cost of a step, in plain steps of as many streams."""
        if timing := self._fresh((num_seqs, drafts, proposing)):
            return timing.seconds / self._timings[num_seqs, 0, False].seconds
        extra_tokens = drafts + (DRAFTER_COST_TOKENS if proposing else 0)
        return 1 + extra_tokens / (FIXED_COST_TOKENS + num_seqs)

    def _fresh(self, shape: _Shape) -> _Timing | None:
        timing = self._timings.get(shape)
        return timing if timing and self._steps - timing.step < LIFETIME else None
