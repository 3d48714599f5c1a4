"""How long a tensor split waits for a step, with stand-ins for a GPU's events."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from finback.core.batch import Span
from finback.core.units import GIB
from finback.stage.tensor_parallel.supervisor import POLL_SECONDS, Supervisor
from finback.stage.tensor_parallel.watchdog import Watchdog, allowance


class Gpu:
    """A lane that has reached so many of its events."""

    def __init__(self):
        self.marked = self.reached = 0

    def mark(self):
        self.marked = number = self.marked + 1
        return SimpleNamespace(query=lambda: self.reached >= number)


def step(tokens, start=0, **fields):
    return [Span(slot=0, start=start, tokens=[0] * tokens, pages=(), **fields)]


def launched(gpu, *batches):
    watchdog = Watchdog(SimpleNamespace(waiting=False))
    for batch in batches:
        with watchdog.timing(gpu, batch, 8):
            pass
    return watchdog


def test_each_burst_is_timed_from_when_the_gpu_has_its_inputs():
    gpu = Gpu()
    watchdog = launched(gpu, step(1), step(1))
    assert watchdog.overdue(100) is None
    for gpu.reached in (1, 3):
        assert watchdog.overdue(7) is None
    assert watchdog.overdue(2) == 9
    gpu.reached = 4
    assert watchdog.overdue(100) is None


def test_a_late_edit_is_not_the_ranks_delay():
    gpu, edit = Gpu(), Future()
    watchdog = launched(gpu, step(1, late_edit=edit))
    gpu.reached = 1
    assert watchdog.overdue(100) is None
    edit.set_result(None)
    assert (watchdog.overdue(7), watchdog.overdue(2)) == (None, 9)


def test_a_launch_that_blocks_the_host_is_timed_too():
    gpu = Gpu()
    watchdog = launched(gpu)
    with watchdog.timing(gpu, step(1), 8):
        gpu.reached = 1
        assert watchdog.overdue(9) == 9


def test_a_slow_cpu_waits_for_the_others_in_proportion_to_its_own_work():
    exchange = SimpleNamespace(waiting=False)
    watchdog = Watchdog(exchange)
    with watchdog.timing(SimpleNamespace(mark=lambda: None), step(1), 8):
        assert watchdog.overdue(10) is None
        exchange.waiting = True
        assert (watchdog.overdue(47), watchdog.overdue(2)) == (None, 49)
    assert watchdog.overdue(100) is None


@pytest.mark.parametrize(
    ("tokens", "start", "pauses", "seconds"),
    [(1, 0, False, 8), (64, 100_000, False, 9), (8192, 0, True, 18), (8192, 1_000_000, True, 86)],
)
def test_a_decode_gets_seconds_and_a_deep_prompt_more(tokens, start, pauses, seconds):
    assert round(allowance(step(tokens, start), 44, pauses=pauses)) == seconds


@pytest.mark.parametrize(("tables", "minutes"), [(0, 10), (189 * GIB, 179)])
def test_a_load_may_spend_long_on_reading_engrams_tables_into_ram(tables, minutes):
    supervisor = Supervisor(["cuda:0"], None, [], tables)
    supervisor.close()  # so that only this test polls
    polls = 0
    while not supervisor._stalled_load():
        polls += 1
    assert round(polls * POLL_SECONDS / 60) == minutes
