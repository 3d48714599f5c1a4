"""How long-running work reports to whoever draws the bar."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with (what is being done, units done, units in all), from one thread at a time."""


def no_progress(task: str, done: int, total: int) -> None:
    """The default for callers that show nothing."""
