"""Measures how fast the disk supplies a model's file."""

import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from finback.core.units import MIB

READ_BYTES = 2 * MIB  # about one matrix of an expert
READERS = 8
SECONDS = 0.25


def read_bandwidth(file: Path) -> float | None:
    """Time parallel reads that bypass the page cache, in bytes a second.

    The result is None if the file refuses such reads, or has too little on the disk to time.
    """
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    except (OSError, AttributeError):  # not every system has the flag
        return None
    try:
        status = os.fstat(descriptor)
        places = status.st_size // READ_BYTES
        # The holes of a sparse file are read without the disk.
        if places < READERS or 512 * status.st_blocks < status.st_size // 2:
            return None
        begun = time.perf_counter()
        with ThreadPoolExecutor(READERS, "finback-disk") as threads:
            reads = [
                threads.submit(_read_until, descriptor, places, begun + SECONDS)
                for _ in range(READERS)
            ]
        return sum(read.result() for read in reads) / (time.perf_counter() - begun) or None
    except OSError:  # a fault of the file is named when it is loaded
        return None
    finally:
        os.close(descriptor)


def _read_until(descriptor: int, places: int, deadline: float) -> int:
    """Read from random places in the file, at least once, and return the bytes read."""
    choose, done = random.Random(), 0
    with mmap.mmap(-1, READ_BYTES) as buffer:  # direct reads need aligned memory
        while True:
            done += os.preadv(descriptor, [buffer], choose.randrange(places) * READ_BYTES)
            if time.perf_counter() >= deadline:
                return done
