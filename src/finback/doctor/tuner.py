"""`finback tune`: times each tunable's alternatives in whole steps, and keeps those that gain.

An alternative counts only if the step keeps every bit of its hidden states and logits.
"""

import logging
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

import torch
from torch import Tensor

from finback.core.errors import DeviceError, OptionError
from finback.core.placement import KernelChoice
from finback.core.progress import Progress
from finback.doctor.card_record import Card, Record, read_record, write_record
from finback.doctor.kernel_check import on_own_lane, summary_of
from finback.doctor.random_model import Blueprint
from finback.doctor.timed_steps import Chosen, Prepared, TimedSteps
from finback.ops.triton.tunables import Alternatives, Settings
from finback.stage.lane import Lane
from finback.weights.checkpoint import Checkpoint

MIN_GAIN = 0.003  # of a step's time; less could be noise
CLEAR_LOSS = 0.03  # so much in one round needs no second
ROUNDS = 5
ROUND_SECONDS = 0.005
ALTERNATIVES_A_CORE = 2  # that compile at once, between two looks at the clock

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuned:
    """The outcome of tuning."""

    chosen: Chosen  # only those that beat the shipped settings
    tried: Sequence[str]  # the tunables that there was time for
    untried: int
    speed_ups: Mapping[int, float]  # of a step of so many tokens, over the shipped settings


def tune_and_store(
    checkpoint: Checkpoint, card: Card, device: str, seconds: float, progress: Progress
) -> Tuned:
    """Tune a card's kernels from their shipped settings. No compiling starts after `seconds`.

    The settings that it does not try, such as those for another model's formats, are kept.
    """
    deadline, record = monotonic() + seconds, read_record(card)
    kernels = record.choice.kernels
    _store(card, record)  # so that a folder which cannot be written costs no time

    def search(lane: Lane) -> Tuned:
        steps = TimedSteps(Blueprint.whole(checkpoint), kernels, lane)
        return _Search(steps, progress).run(lambda: monotonic() >= deadline)

    tuned = on_own_lane(device, search)
    kept = {name: each for name, each in record.choice.settings.items() if name not in tuned.tried}
    _store(card, record.choosing(KernelChoice(kernels, {**kept, **tuned.chosen})))
    return tuned


def _store(card: Card, record: Record) -> None:
    try:
        write_record(card, record)
    except OSError as error:
        raise OptionError(f"Cannot store settings in {card.path}: {error.strerror}.") from None


class _Search:
    """Takes each tunable once, in the first size of step that uses it."""

    def __init__(self, steps: TimedSteps, progress: Progress) -> None:
        self._steps = steps
        self._progress = progress
        self._chosen: dict[str, Settings] = {}
        self._tried: list[str] = []

    def run(self, out_of_time: Callable[[], bool]) -> Tuned:
        met = self._steps.warm_up(self._progress)
        total = len({name for tunables in met.values() for name in tunables})
        for size, tunables in met.items():
            new = {name: each for name, each in tunables.items() if name not in self._tried}
            for batch in _batches(new):
                if not out_of_time():
                    self._tune(size, batch)
                    self._steps.forget_graphs()
                    self._progress("Tuning", len(self._tried), total)
        # A choice has been compared in only one of the sizes that use it.
        for size, tunables in met.items():
            if not _same_bits(self._bits(size, self._chosen), self._bits(size, {})):
                _log.warning("The settings for steps of %d tokens changed a result.", size)
                self._chosen = {n: each for n, each in self._chosen.items() if n not in tunables}
            self._steps.forget_graphs()
        speed_ups = {size: self._speed_up(size) for size in sorted(met)}
        return Tuned(self._chosen, self._tried, total - len(self._tried), speed_ups)

    def _tune(self, size: int, tunables: Mapping[str, Alternatives]) -> None:
        trials = [(name, settings) for name, each in tunables.items() for settings in each]
        self._steps.compile(size, [self._chosen | {name: settings} for name, settings in trials])
        best = self._steps.prepare(size, self._chosen)
        expected = _bits_of(best)
        if not _same_bits(_bits_of(best), expected):
            raise DeviceError("A step gave two results. Run `finback doctor --kernels`.")
        for name, settings in trials:
            chosen = self._chosen | {name: settings}
            try:
                alternative = self._steps.prepare(size, chosen)
            except Exception as error:  # it does not compile, or needs more than the GPU has
                _log.debug("%s with %s: %s", name, settings, summary_of(error))
                continue
            ratio = self._ratio(alternative, best)
            # A race shows in some runs only.
            same = all(_same_bits(_bits_of(alternative), expected) for _ in range(ROUNDS))
            _log.debug("%s with %s: %.4f of the time, same bits: %s", name, settings, ratio, same)
            if same and ratio < 1 - MIN_GAIN:
                best, self._chosen = alternative, chosen
        self._tried += tunables

    def _bits(self, size: int, chosen: Chosen) -> list[Tensor]:
        return _bits_of(self._steps.prepare(size, chosen))

    def _speed_up(self, size: int) -> float:
        prepare = self._steps.prepare
        ratio = self._ratio(prepare(size, self._chosen), prepare(size, {}))
        self._steps.forget_graphs()
        return 1 / ratio

    def _ratio(self, alternative: Prepared, best: Prepared) -> float:
        """An alternative's time over the best's. They take turns, since a GPU's clock drifts."""
        seconds, ratios = self._steps.seconds, []
        repeats = max(int(ROUND_SECONDS / seconds(best, 1)), 1)
        for _ in range(ROUNDS):
            ratios.append(seconds(alternative, repeats) / seconds(best, repeats))
            if min(ratios) > 1 + CLEAR_LOSS:
                break
        return statistics.median(ratios)


def _batches(tunables: Mapping[str, Alternatives]) -> Iterator[dict[str, Alternatives]]:
    """Groups of tunables with enough alternatives to keep every core compiling."""
    batch: dict[str, Alternatives] = {}
    for name, alternatives in tunables.items():
        batch[name] = alternatives
        if sum(map(len, batch.values())) >= ALTERNATIVES_A_CORE * (os.cpu_count() or 1):
            yield batch
            batch = {}
    if batch:
        yield batch


def _bits_of(prepared: Prepared) -> list[Tensor]:
    """Run a step, and copy its outputs, which the next one overwrites."""
    prepared.run()
    return [output.view(torch.int32).clone() for output in prepared.outputs]


def _same_bits(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, found, expected))
