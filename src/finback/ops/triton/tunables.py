"""The launch settings that `finback tune` may change, and the values that it has chosen.

A *tunable* is one kernel at one shape, with a few alternatives for its settings. None may be meant
to change the order of a sum. A compiler can still do so, so `finback tune` compares the bits.
"""

from collections.abc import Mapping, Sequence

Settings = Mapping[str, int]
Alternatives = Sequence[Settings]


class Tunables:
    """The tunables that one device's launches have met, and the alternative chosen for some."""

    def __init__(self, chosen: Mapping[str, Settings] | None = None) -> None:
        self.chosen = dict(chosen or {})
        self.met: dict[str, Alternatives] = {}

    def __call__(self, name: str, alternatives: Alternatives) -> Settings:
        """Returns the settings that override a tunable's shipped ones, which are usually none."""
        self.met[name] = alternatives
        settings = self.chosen.get(name, {})
        return settings if settings in alternatives else {}


def table(names: Sequence[str], *rows: Sequence[int]) -> Alternatives:
    """Returns an alternative for each row, which has a value for each of the settings' `names`."""
    return tuple(dict(zip(names, row, strict=True)) for row in rows)
