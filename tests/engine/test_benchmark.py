"""The benchmark's arithmetic, on a clock that ticks once for each step that is read."""

import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from finback import EngineError, OptionError
from finback.core.batch import PAGE_TOKENS
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine.benchmark import agents, rates, turns
from finback.engine.cache.settings import CacheSettings
from finback.engine.engine import Engine
from finback.engine.loop import StepLoop
from support.fake_stage import EOS, VOCAB, FakeStage
from support.waiting import PATIENCE


def min_capacity(depth, num_seqs, chunk):
    return Capacity(
        ctx=rates.longest_sequence(depth, num_seqs, chunk),
        chunk=chunk,
        slots=num_seqs,
        pages=rates.pool_tokens(depth, num_seqs, chunk) // PAGE_TOKENS,
    )


@pytest.fixture
def step_clock(monkeypatch):
    now, collect = [0], StepLoop._collect

    def tick_and_collect(loop, step):
        now[0] += 1
        collect(loop, step)

    monkeypatch.setattr(StepLoop, "_collect", tick_and_collect)
    clock = SimpleNamespace(perf_counter=lambda: now[0])
    monkeypatch.setattr("finback.engine.loop.time", clock)
    monkeypatch.setattr("finback.engine.generation.time", clock)
    monkeypatch.setattr(turns, "time", clock)
    monkeypatch.setattr(agents, "time", clock)


@pytest.fixture
def measure(step_clock):
    def measure(capacity, depth, num_seqs, devices=1, lag=2):
        # This stage is so quick that it must be made to wait until all sequences are queued.
        all_queued, submitted = threading.Event(), count(1)
        stage = FakeStage(
            capacity, devices=devices, lag=lag, before_step=lambda number: all_queued.wait(PATIENCE)
        )
        with closing(Engine(stage, capacity, vocab=VOCAB, eos=EOS, devices=devices)) as engine:

            def submit(prompt, *, temperature, seed, **limits):
                all_queued.clear()
                sampling = Sampling(temperature=temperature, seed=seed)
                generation = engine.submit(prompt, sampling, **limits)
                if next(submitted) % num_seqs == 0:
                    all_queued.set()
                return generation

            return rates.measure(submit, capacity, VOCAB, depth, num_seqs)

    return measure


@pytest.mark.parametrize(("depth", "chunk"), [(1, 1), (512, 64)])
def test_one_sequence_reads_a_chunk_or_samples_a_token_in_each_step(measure, depth, chunk):
    run = measure(min_capacity(depth, 1, chunk), depth, 1)
    assert (run.prefill_tok_s, run.decode_tok_s) == (chunk, 1)


@pytest.mark.parametrize(("num_seqs", "lag"), [(4, 1), (8, 4)])
def test_every_sequence_decodes_through_the_timed_steps(measure, num_seqs, lag):
    pool = rates.ample_pool_tokens(1500, num_seqs, 512)
    capacity = Capacity(ctx=pool, chunk=512, slots=num_seqs, pages=pool // PAGE_TOKENS)
    run = measure(capacity, 1500, num_seqs, lag=lag)
    assert run.decode_tok_s == pytest.approx(num_seqs, rel=0.01)
    assert 512 / (2 + lag) < run.prefill_tok_s < 512  # the decode steps beside it count too


@pytest.mark.parametrize("room", [{"ctx": 900}, {"pages": 100}])
def test_a_head_start_that_leaves_no_room_gives_no_rate(measure, room):
    with pytest.raises(EngineError, match="ran out of room"):
        measure(replace(min_capacity(300, 4, 64), **room), 300, 4, lag=60)


def test_sequences_in_micro_batches_all_decode_through_the_timed_steps(measure):
    run = measure(Capacity(ctx=1024, chunk=64, slots=4, pages=32), 300, 4, devices=2)
    assert run.decode_tok_s == pytest.approx(2, rel=0.01)  # a step holds half of the sequences


@pytest.mark.parametrize(
    ("short", "message"),
    [
        ({"slots": 3}, "--max-streams 4"),
        ({"ctx": 400}, "context of 445"),
        ({"pages": 12}, "the pool holds 1536"),
        ({"chunk": 3}, "--chunk 3"),
    ],
)
def test_a_run_that_cannot_fit_is_refused(measure, short, message):
    with pytest.raises(OptionError, match=message):
        measure(replace(min_capacity(300, 4, 64), **short), 300, 4)


@contextmanager
def recording(host_bytes=2**30):
    """Yields a `submit` on an engine with a prefix cache, and a list of what it was asked."""
    capacity, asked = Capacity(ctx=4096, chunk=64, slots=4, pages=128), []
    cache = CacheSettings(host_bytes=host_bytes)
    with closing(
        Engine(FakeStage(capacity), capacity, vocab=VOCAB, eos=EOS, cache=cache)
    ) as engine:

        def submit(prompt, *, temperature, top_p, seed, **limits):
            sampling = Sampling(temperature=temperature, top_p=top_p, seed=seed)
            generation = engine.submit(prompt, sampling, **limits)
            asked.append(SimpleNamespace(prompt=prompt, sampling=sampling, generation=generation))
            return generation

        yield submit, asked


@pytest.fixture
def short_sessions(monkeypatch):
    monkeypatch.setattr(agents, "HISTORY_TOKENS", (300, 900))
    monkeypatch.setattr(agents, "RESULT_TOKENS", (5, 200))
    monkeypatch.setattr(agents, "REPLY_TOKENS", (5, 50))


@pytest.mark.parametrize(("depth", "cached", "steps"), [(512, 512, 4), (600, 512, 5), (9, 0, 4)])
def test_every_turn_is_fresh_and_follows_a_cached_history(step_clock, depth, cached, steps):
    with recording() as (submit, asked):
        assert turns.History(submit, VOCAB, depth).measure(200) == turns.TurnLatency(
            depth, 200, steps
        )
    assert [each.generation.cached_tokens for each in asked[1:]] == [cached] * 6
    assert len({tuple(each.prompt[depth:]) for each in asked[1:]}) == 6


def test_a_history_that_the_cache_lost_gives_no_figure(short_sessions):
    with recording(host_bytes=0) as (submit, _):
        with pytest.raises(EngineError, match="only 0 of a history's 512"):
            turns.History(submit, VOCAB, 512).measure(10)
        with pytest.raises(EngineError, match="--kv-ram"):
            agents.measure(submit, VOCAB, agents.scripts_for(2))


def test_scripts_are_seeded_and_within_their_bounds():
    scripts = agents.scripts_for(64)
    assert scripts[:8] == agents.scripts_for(8)
    assert all(8000 <= script.history <= 64000 for script in scripts)
    lengths = [turn for script in scripts for turn in script.turns]
    assert all(50 <= result <= 4000 and 50 <= reply <= 500 for result, reply in lengths)


def test_agents_extend_their_own_conversations(short_sessions):
    scripts = agents.scripts_for(3)
    with recording() as (submit, asked):
        assert agents.measure(submit, VOCAB, scripts).agents == 3
    assert {(each.sampling.temperature, each.sampling.top_p) for each in asked} == {(1, 0.95)}
    for script, first in zip(scripts, asked, strict=False):
        own = [each for each in asked[3:] if each.prompt[: script.history] == first.prompt]
        replies = [each.generation.completion_tokens for each in own]
        assert replies == [reply for _, reply in script.turns]
        assert len(own[-1].prompt) + replies[-1] == script.length


def test_an_agents_figures_leave_out_the_reading_of_its_history(step_clock):
    script = agents.Script(0, history=1025, turns=((10, 4), (150, 4), (10, 4)))
    with recording() as (submit, _):
        run = agents.measure(submit, VOCAB, [script])
    assert (run.ttft_p50_s, run.ttft_p95_s) == (1, pytest.approx(2.8))  # of 1, 3 and 1 steps
    assert (run.itl_p99_s, run.output_tok_s) == (1, 12 / 14)
