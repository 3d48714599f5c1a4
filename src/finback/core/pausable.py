"""Work that pauses, so that one thread can interleave it with other work."""

from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")

Pausable = Generator[None, None, Result]
"""A generator that yields at each pause, and returns the work's result."""


def finish(work: Pausable[Result]) -> Result:
    """Run work to its end without pausing."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: Result = end.value
            return result
