"""Waits for what a server does in its own time."""

import time

from support.scripted import PATIENCE


def eventually(read):
    """The first true value that `read` gives."""
    deadline = time.monotonic() + PATIENCE
    while not (value := read()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
