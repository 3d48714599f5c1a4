"""The measured wall time of decode steps, which decides whether drafts pay."""

from collections import deque
from dataclasses import dataclass, field
from statistics import median_low

SAMPLES = 5  # the median of so many times counts, so that one stall changes nothing
LIFETIME = 512  # a time expires after so many steps, since it changes with depth and load

# Until it is measured, a step is assumed to cost what its tokens and so many more would.
FIXED_COST_TOKENS = 3.0
DRAFTER_COST_TOKENS = 1.5

_Shape = tuple[int, int, bool]  # num_seqs, drafts, proposing


@dataclass
class _Timing:
    """The recent times of one shape of step, their median, and the step that was last measured."""

    samples: deque[float] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    seconds: float = 0.0
    step: int = 0


class StepCosts:
    """Recent step times, by the numbers of sequences and drafts and whether the drafter ran.

    The number of tokens alone would not do: each sequence reads a KV cache of its own, while a
    draft shares its sequence's.
    """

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
        """Whether a plain step of `num_seqs` sequences has been measured, as a baseline."""
        timing = self._fresh((num_seqs, 0, False))
        return timing is not None and len(timing.samples) > 1

    def measured(self, num_seqs: int, drafts: int, proposing: bool) -> bool:
        """Whether the cost of such a step is known, and not only assumed."""
        return self._fresh((num_seqs, drafts, proposing)) is not None

    def relative(self, num_seqs: int, drafts: int, proposing: bool) -> float:
        """The cost of a step, as a multiple of a plain step with as many sequences."""
        if timing := self._fresh((num_seqs, drafts, proposing)):
            return timing.seconds / self._timings[num_seqs, 0, False].seconds
        extra_tokens = drafts + (DRAFTER_COST_TOKENS if proposing else 0)
        return 1 + extra_tokens / (FIXED_COST_TOKENS + num_seqs)

    def _fresh(self, shape: _Shape) -> _Timing | None:
        timing = self._timings.get(shape)
        return timing if timing and self._steps - timing.step < LIFETIME else None
