"""Replaces a file in one step, and reads one that a system need not have."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the target's place only if the block succeeds."""
    # Writers in two threads, or in two containers, can have the same process id.
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def text_or_empty(path: Path) -> str:
    """Read a file such as those in /proc and /sys. One that cannot be read has no text."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
