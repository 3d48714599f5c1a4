"""The callback by which long-running work reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with (what is being done, units done, units in all), from one thread at a time."""


def no_progress(task: str, done: int, total: int) -> None:
    """Ignore a report of progress. This is the default for callers that show none."""
