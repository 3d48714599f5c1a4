"""Paths as users type them."""

import os
from pathlib import Path


def expand_home(name: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, does not raise on "~name" for an unknown user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
