"""The benchmark's arithmetic, on a clock that ticks once for each step that is read."""

import threading
from contextlib import closing
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from finback import OptionError
from finback.core.batch import PAGE_TOKENS
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine import benchmark
from finback.engine.engine import Engine
from finback.engine.loop import StepLoop
from support.fake_stage import EOS, VOCAB, FakeStage
from support.waiting import PATIENCE


def min_capacity(depth, num_seqs, chunk):
    return Capacity(
        ctx=benchmark.longest_sequence(depth, num_seqs, chunk),
        chunk=chunk,
        slots=num_seqs,
        pages=benchmark.pool_tokens(depth, num_seqs, chunk) // PAGE_TOKENS,
    )


@pytest.fixture
def measure(monkeypatch):
    now, collect = [0], StepLoop._collect

    def tick_and_collect(loop, step):
        now[0] += 1
        collect(loop, step)

    monkeypatch.setattr(StepLoop, "_collect", tick_and_collect)
    clock = SimpleNamespace(perf_counter=lambda: now[0])
    monkeypatch.setattr("finback.engine.loop.time", clock)
    monkeypatch.setattr("finback.engine.generation.time", clock)

    def measure(capacity, depth, num_seqs, devices=1):
        # This stage is so quick that it must be made to wait until all sequences are queued.
        all_queued, submitted = threading.Event(), count(1)
        stage = FakeStage(
            capacity, devices=devices, before_step=lambda number: all_queued.wait(PATIENCE)
        )
        with closing(Engine(stage, capacity, vocab=VOCAB, eos=EOS, devices=devices)) as engine:

            def submit(prompt, *, temperature, seed, **limits):
                all_queued.clear()
                sampling = Sampling(temperature=temperature, seed=seed)
                generation = engine.submit(prompt, sampling, **limits)
                if next(submitted) % num_seqs == 0:
                    all_queued.set()
                return generation

            return benchmark.measure(submit, capacity, VOCAB, depth, num_seqs)

    return measure


@pytest.mark.parametrize(
    ("depth", "num_seqs", "chunk", "prefill_steps"),
    [(1, 1, 1, 1), (512, 1, 64, 8), (300, 4, 64, 20), (500, 8, 16, 332)],
)
def test_every_sequence_decodes_through_the_timed_steps(
    measure, depth, num_seqs, chunk, prefill_steps
):
    run = measure(min_capacity(depth, num_seqs, chunk), depth, num_seqs)
    assert run.decode_tok_s == num_seqs
    assert run.prefill_tok_s == depth * num_seqs / prefill_steps


def test_sequences_in_micro_batches_all_decode_through_the_timed_steps(measure):
    run = measure(min_capacity(300, 4, 64), 300, 4, devices=2)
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
