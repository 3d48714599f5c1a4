"""Prompt steps in the background, through the engine's thread."""

import threading
from dataclasses import replace

import pytest

from finback.core.errors import WorkerLostError
from finback.engine.loop import DEFERRED_STEPS
from finback.engine.speculation.controller import DraftController
from support.caching import Cached, finished, text
from support.fake_stage import Brake, FakeStage, Flaky
from support.waiting import PATIENCE


def test_decodes_go_on_while_a_prompt_step_is_unfinished_and_teach_no_costs(monkeypatch):
    brake, recorded = Brake(step=5), []
    monkeypatch.setattr(DraftController, "record", lambda self, batch, _: recorded.append(batch))
    with Cached(lag=30, before_step=brake) as cached:
        chat = cached.submit(text(0, 9), 100)
        brake.wait()
        long = cached.submit(text(1, 2048))
        brake.open()
        first_token = finished(long).sampled_at[0]
        meanwhile = sum(at < first_token for at in finished(chat).sampled_at[5:])
        stats = cached.stats()
    assert (stats.decode_steps, stats.steps_ahead) == (99, 98)
    assert abs(stats.steps_beside_prompts - meanwhile) <= 2  # those in flight at either end
    assert [len(span.tokens) for (span,) in cached.stage.prompt_steps] == [9, *[512] * 4]
    assert 60 <= meanwhile <= 65  # two chunks are in flight at a time
    assert len(cached.stage.decode_steps) == 99
    assert 30 <= len(recorded) <= 99 - meanwhile


def test_a_prompt_of_one_new_token_is_a_prompt_step_with_its_restore():
    with Cached() as cached:
        cached.ask(text(0, 129))
        cached.ask(text(0, 129))
    (span,) = cached.stage.prompt_steps[-1]
    assert (span.start, span.end, span.restore is not None) == (128, 129, True)


def test_a_token_does_not_wait_for_its_steps_saves_and_the_next_request_finds_them():
    copied = threading.Event()

    class SlowCopies(FakeStage):
        def step(self, batch, **options):
            future = super().step(batch, **options)
            return replace(future, saves=[lambda: copied.wait(PATIENCE) and future.saves[0]()])

    with Cached(stage=SlowCopies) as cached:
        first = cached.submit(text(0, 300))
        assert [next(first).id] == first.reply
        second = cached.submit(text(0, 300))
        copied.set()
        assert finished(second).cached_tokens == 256


@pytest.mark.parametrize("length", [256, 300, 380])
def test_the_first_decodes_do_not_wait_for_the_prompts_saves(length):
    """The shortest needs a page at once, and the longest soon saves again."""
    decodes_before = []

    class Watched(FakeStage):
        def step(self, batch, **options):
            future = super().step(batch, **options)

            def saves():
                decodes_before.append(len(self.decode_steps))
                return future.saves[0]()

            return replace(future, saves=[saves])

    with Cached(stage=Watched) as cached:
        first = cached.ask(text(0, length), 40)
        second = cached.ask(text(0, length) + first.reply)
    assert second.cached_tokens == (length + 39) // 128 * 128
    assert min(384 - length, DEFERRED_STEPS) <= decodes_before[0] <= DEFERRED_STEPS + 1


@pytest.mark.parametrize("count", [1, 5, 40, 100])
def test_a_worker_lost_between_a_token_and_its_saves_repeats_no_token(count):
    def lost():
        raise WorkerLostError("It was lost.")

    class LosesSaves(Flaky):
        def step(self, batch, **options):
            future = super().step(batch, **options)
            return replace(future, saves=[lost]) if self.steps == 1 else future

    with Cached(stage=lambda capacity: LosesSaves(capacity, ())) as cached:
        cached.ask(text(0, 300), count)
        cached.ask(text(0, 300), count)
        assert cached.stats().used_pages == 0


@pytest.mark.parametrize("death", range(5, 16))
def test_a_worker_lost_with_both_kinds_of_step_in_flight(death):
    with Cached(stage=lambda capacity: Flaky(capacity, {death}), chunk=64, devices=2) as cached:
        for generation in [cached.submit(text(0, 9), 40), cached.submit(text(1, 1000), 5)]:
            finished(generation)
        assert (cached.stats().used_slots, cached.stats().used_pages) == (0, 0)


def test_a_sequence_that_gives_its_slot_back_resumes_from_the_cache():
    brake = Brake(step=150)
    with Cached(slots=2, before_step=brake) as cached:
        crowd = [cached.submit(text(seed, 20), 300, group="crowd") for seed in range(3)]
        brake.wait()
        chat = cached.submit(text(9, 20), 5)
        brake.open()
        ends = [finished(each).sampled_at[-1] for each in (chat, *crowd)]
    assert min(ends) == ends[0]
    starts = [span.start for batch in cached.stage.prompt_steps for span in batch]
    assert sorted(starts) == [0, 0, 0, 0, 128]
