"""The engine over a stage that loses its whole KV cache, as a cluster does with a worker."""

from contextlib import closing
from dataclasses import replace

import pytest

from finback.core.errors import EngineError
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine.engine import Engine
from finback.engine.loop import MAX_LOSSES
from finback.engine.scheduler import Scheduler
from support.cluster import in_background
from support.fake_stage import EOS, VOCAB, Brake, FakeStage, Flaky, alone, logits_alone
from support.waiting import PATIENCE

CAPACITY = Capacity(ctx=512, chunk=8, slots=2, pages=8)
PROMPTS = [list(range(2, 22)), [5], [9, 8, 7]]


def engine_over(stage):
    return closing(Engine(stage, CAPACITY, vocab=VOCAB, eos=EOS, devices=2))


def submit(engine, prompt):
    return engine.submit(prompt, Sampling(seed=3), max_tokens=6, ignore_eos=True)


def ids(generation):
    return [token.id for token in generation]


@pytest.mark.parametrize("death", range(1, 17))
def test_no_token_is_lost_or_repeated_whichever_step_is_lost(death):
    stage = Flaky(CAPACITY, {death, death + 7})
    with engine_over(stage) as engine:
        generations = [submit(engine, prompt) for prompt in PROMPTS]
        assert [ids(each) for each in generations] == [alone(each, 3, 6) for each in PROMPTS]
        assert stage.died.is_set()
        assert (engine.stats().used_slots, engine.stats().used_pages) == (0, 0)


def test_logits_start_over():
    with engine_over(Flaky(CAPACITY, {3})) as engine:
        assert [x for part in engine.logits(PROMPTS[0]) for x in part] == logits_alone(PROMPTS[0])


def test_requests_wait_through_an_outage_and_can_be_cancelled():
    stage = Flaky(CAPACITY, {2}, repairs=False)
    with engine_over(stage) as engine:
        early = submit(engine, PROMPTS[1])
        assert stage.died.wait(PATIENCE)
        assert (engine.failure, engine.fatal) == ("It is missing.", False)
        late, cancelled = submit(engine, PROMPTS[2]), submit(engine, PROMPTS[0])
        cancelled.cancel()
        assert (ids(cancelled), cancelled.finish_reason) == ([], "cancelled")
        stage.missing = False
        assert [ids(early), ids(late)] == [alone(prompt, 3, 6) for prompt in PROMPTS[1:]]
        assert engine.failure is None


def test_past_the_deadline_requests_fail_until_the_worker_is_back():
    stage = Flaky(CAPACITY, {2}, repairs=False, deadline=0)
    with engine_over(stage) as engine:
        for _ in range(2):
            with pytest.raises(EngineError, match=r"It is missing\. No replacement"):
                ids(submit(engine, PROMPTS[1]))
        stage.missing = False
        assert ids(submit(engine, PROMPTS[1])) == alone(PROMPTS[1], 3, 6)


def test_a_request_that_kills_every_worker_is_given_up():
    stage = Flaky(CAPACITY, range(10**9))
    with engine_over(stage) as engine:
        with pytest.raises(EngineError, match=f"{MAX_LOSSES} times in a row"):
            ids(submit(engine, PROMPTS[1]))
        stage.deaths = ()
        assert ids(submit(engine, PROMPTS[1])) == alone(PROMPTS[1], 3, 6)


def test_its_neighbours_do_not_share_its_blame():
    class Poisoned(Flaky):
        def step(self, batch, **options):
            self.deaths = range(10**9) if any(77 in span.tokens for span in batch) else ()
            return super().step(batch, **options)

    with engine_over(Poisoned(CAPACITY, ())) as engine:
        poison, harmless = submit(engine, [2] * 9 + [77]), submit(engine, list(range(2, 70)))
        with pytest.raises(EngineError, match=f"{MAX_LOSSES} times in a row"):
            ids(poison)
        assert ids(harmless) == alone(list(range(2, 70)), 3, 6)


def test_closing_ends_the_wait():
    stage = Flaky(CAPACITY, {1}, repairs=False)
    with engine_over(stage) as engine:
        generation = submit(engine, PROMPTS[1])
        assert stage.died.wait(PATIENCE)
    with pytest.raises(EngineError, match="closed"):
        ids(generation)


@pytest.mark.parametrize("num_seqs", [2, 3])
def test_a_suspect_does_not_wait_for_the_steps_of_those_that_it_keeps_out(num_seqs):
    """All the sequences are suspects after two losses, and then run one at a time."""
    capacity, brake = replace(CAPACITY, slots=3), Brake()

    class Held(Flaky):
        def step(self, batch, **options):
            brake(self.steps)
            return super().step(batch, **options)

    stage, prompts = (
        Held(capacity, range(1, MAX_LOSSES)),
        [[5 + number] for number in range(num_seqs)],
    )
    with closing(Engine(stage, capacity, vocab=VOCAB, eos=EOS, devices=2)) as engine:
        generations = [submit(engine, prompt) for prompt in prompts]
        brake.open()
        for generation, prompt in zip(generations, prompts, strict=True):
            assert in_background(ids, generation).result(PATIENCE) == alone(prompt, 3, 6)


def test_a_fault_in_the_engine_itself_still_ends_every_request(monkeypatch):
    def broken(self, sequence):
        raise RuntimeError("The books do not balance.")

    monkeypatch.setattr(Scheduler, "remove", broken)
    stage = FakeStage(CAPACITY, devices=2, before_step=(brake := Brake()))
    with engine_over(stage) as engine:
        generations = [submit(engine, prompt) for prompt in PROMPTS]
        generations[0].cancel()
        brake.open()
        assert in_background(ids, generations[0]).result(PATIENCE) == []
        for generation in generations[1:]:
            with pytest.raises(EngineError, match="do not balance"):
                in_background(ids, generation).result(PATIENCE)
        assert stage.closed.wait(PATIENCE)


def test_a_stage_that_breaks_while_idle_is_the_engines_failure_even_after_closing():
    stage = FakeStage(CAPACITY)
    with closing(Engine(stage, CAPACITY, vocab=VOCAB, eos=EOS)) as engine:
        assert (engine.fatal, engine.failure) == (False, None)
        stage.failure = "It broke."
        assert (engine.fatal, engine.failure) == (True, "It broke.")
    stage.failure = None
    assert (engine.fatal, engine.failure) == (True, "It broke.")
