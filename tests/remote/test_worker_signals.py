"""A worker that is told to stop just as it has lost its coordinator."""

import signal
import sys
from unittest import mock

import pytest

from finback.core.collector import COLLECTOR_PAUSED
from finback.core.progress import no_progress
from finback.remote.worker import Worker


class LostStep:
    """Garbage in a cycle, during whose collection a signal arrives."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        signal.raise_signal(signal.SIGUSR1)


def test_a_signal_during_the_collection_of_lost_steps_still_stops_it():
    worker = mock.Mock(spec=Worker)
    worker._join.side_effect = [mock.Mock(), AssertionError("it went on to rejoin")]
    worker._serve.side_effect = lambda *_: LostStep() and None
    previous = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    try:
        with COLLECTOR_PAUSED, pytest.raises(SystemExit):
            Worker.run(worker, no_progress)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    worker._unload.assert_called_once()
