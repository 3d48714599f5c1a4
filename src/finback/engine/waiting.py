"""The queue of sequences that wait for a slot, in which requests go round-robin."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator

from finback.engine.sequence import Sequence

MAX_PASSES = 32
"""Once so many have been admitted ahead of the sequence that has waited longest, it goes first."""

_Line = OrderedDict[Sequence, None]


class WaitingQueue:
    """The waiting sequences, by priority and then by group. Adding or removing one is O(1)."""

    def __init__(self) -> None:
        self._by_age: _Line = OrderedDict()
        self._by_priority: dict[int, OrderedDict[Hashable, _Line]] = {}
        self._passes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._by_age

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        """Queue a sequence behind its equals, or with `first` ahead of them."""
        self._by_age[sequence] = None
        groups = self._by_priority.setdefault(sequence.priority, OrderedDict())
        line = groups.setdefault(sequence.group_key, OrderedDict())
        line[sequence] = None
        if first:
            line.move_to_end(sequence, last=False)
            groups.move_to_end(sequence.group_key, last=False)

    def remove(self, sequence: Sequence) -> None:
        del self._by_age[sequence]
        groups = self._by_priority[sequence.priority]
        del groups[sequence.group_key][sequence]
        if not groups[sequence.group_key]:
            del groups[sequence.group_key]
        if not groups:
            del self._by_priority[sequence.priority]

    def take(self, sequence: Sequence) -> None:
        """Remove a sequence that is being admitted, and send its group to the back."""
        oldest = next(iter(self._by_age))
        self._passes = 0 if sequence is oldest else self._passes + 1
        if self._passes >= MAX_PASSES:
            oldest.overdue = True
        self._by_priority[sequence.priority].move_to_end(sequence.group_key)
        self.remove(sequence)

    def in_order(self, held: Counter[Hashable]) -> Iterator[Sequence]:
        """Yield the sequences in the order of admission, given the slots that each group holds.

        The lowest priority value is first, and within it the group with the fewest slots. It is
        lazy, so the head of a long queue is cheap.
        """
        oldest = next(iter(self._by_age), None)
        overdue = oldest if oldest and oldest.overdue else None
        if overdue:
            yield overdue
        for priority in sorted(self._by_priority):
            for line in _fewest_first(self._by_priority[priority], held):
                yield from (each for each in line if each is not overdue)


def _fewest_first(groups: OrderedDict[Hashable, _Line], held: Counter[Hashable]) -> Iterator[_Line]:
    holders = []
    for group, line in groups.items():
        if held[group]:
            holders.append(group)
        else:
            yield line
    for group in sorted(holders, key=lambda group: held[group]):
        yield groups[group]
