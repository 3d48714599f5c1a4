"""Paths as users type them."""

import os
from collections.abc import Iterator
from pathlib import Path

MAX_LINKS = 40  # as in Linux


def expand_home(name: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, does not raise on "~name" for an unknown user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def link_chain(path: Path) -> Iterator[Path]:
    """The path, then each that it leads to. `resolve` would skip those in the middle."""
    for _ in range(MAX_LINKS):
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()
