"""The launch settings that `finback tune` may change, and the values that it has chosen.

A *tunable* is one kernel at one shape, with a few candidates for its settings. No candidate may be
meant to change the order of a sum. A compiler can still do so, so `finback tune` compares the bits.
"""

from collections.abc import Mapping, Sequence

Settings = Mapping[str, int]
Candidates = Sequence[Settings]


class Tunables:
    """The tunables that one device's launches have met, and the candidate chosen for some."""

    def __init__(self, chosen: Mapping[str, Settings] | None = None) -> None:
        self.chosen = dict(chosen or {})
        self.met: dict[str, Candidates] = {}

    def __call__(self, name: str, candidates: Candidates) -> Settings:
        """Returns the settings that override a tunable's shipped ones, which are usually none."""
        self.met[name] = candidates
        settings = self.chosen.get(name, {})
        return settings if settings in candidates else {}


def table(names: Sequence[str], *rows: Sequence[int]) -> Candidates:
    """Returns a candidate for each row, which has a value for each of the settings' `names`."""
    return tuple(dict(zip(names, row, strict=True)) for row in rows)
