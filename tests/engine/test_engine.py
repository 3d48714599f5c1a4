"""Requests through the engine's real thread, over a stage that checks every span."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain

import numpy as np
import pytest

from finback import ContextLengthError, EngineError, RequestError
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine.engine import Engine
from finback.engine.generation import Generation
from finback.engine.loop import Inbox, StepLoop
from finback.engine.request import Request
from finback.engine.scheduler import Scheduler
from finback.engine.sequence import Sequence
from support.fake_stage import EOS, VOCAB, Brake, FakeStage, alone, logits_alone
from support.waiting import PATIENCE

PROMPT = [5, 6, 7]


def build(ctx=512, chunk=32, slots=4, pages=16, devices=1, **behaviour):
    capacity = Capacity(ctx=ctx, chunk=chunk, slots=slots, pages=pages)
    stage = FakeStage(capacity, devices=devices, **behaviour)
    return Engine(stage, capacity, vocab=VOCAB, eos=EOS, devices=devices), stage


@pytest.fixture
def start():
    with ExitStack() as engines:

        def start(**options):
            engine, stage = build(**options)
            return engines.enter_context(closing(engine)), stage

        yield start


def submit(engine, prompt=PROMPT, seed=0, max_tokens=10, ignore_eos=True):
    return engine.submit(prompt, Sampling(seed=seed), max_tokens=max_tokens, ignore_eos=ignore_eos)


def ids(generation):
    return [token.id for token in generation]


def test_each_step_is_launched_before_the_last_is_read(start):
    engine, stage = start()
    generation = submit(engine)
    assert ids(generation) == alone(PROMPT, 0, 10)
    assert generation.finish_reason == "length"
    assert (generation.prompt_tokens, generation.completion_tokens) == (3, 10)
    assert stage.in_flight_at_launch == [0, 0] + [1] * 8
    assert ids(generation) == []


def test_a_prompts_chunks_fill_every_device_and_its_spans_do_not_change(start):
    prompt = [position % VOCAB for position in range(200)]
    spans = []
    for devices in (1, 3):
        engine, stage = start(devices=devices)
        assert ids(submit(engine, prompt)) == alone(prompt, 0, 10)
        assert stage.in_flight_at_launch[:7] == [min(step, devices) for step in range(7)]
        spans.append([(span.start, span.end) for span in chain(*stage.batches)])
    assert spans[0] == spans[1]


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_each_device_decodes_another_group_of_requests(start, devices):
    brake = Brake()
    engine, stage = start(slots=6, devices=devices, before_step=brake)
    generations = [submit(engine, seed=seed, max_tokens=40) for seed in range(6)]
    brake.open()
    assert [ids(each) for each in generations] == [alone(PROMPT, seed, 40) for seed in range(6)]
    assert stage.in_flight_at_launch[20:40] == [devices] * 20
    for step in range(20, 40):
        together = stage.batches[step : step + devices]
        assert [len(batch) for batch in together] == [6 // devices] * devices
        assert sorted(span.slot for span in chain(*together)) == list(range(6))


def test_closing_waits_for_every_step_in_flight():
    engine, stage = build(ctx=2**20, pages=2**13, devices=3)
    generations = [submit(engine, max_tokens=None) for _ in range(4)]
    for _ in range(5):
        next(generations[-1])
    engine.close()
    assert (max(stage.in_flight_at_launch), stage.in_flight) == (3, 0)


def test_eos_stops_a_request_and_the_step_after_it_is_discarded(start):
    engine, stage = start()
    expected = alone(PROMPT, 0, 500, ignore_eos=False)
    generation = submit(engine, max_tokens=None, ignore_eos=False)
    assert ids(generation) == expected
    assert generation.finish_reason == "stop"
    engine.close()
    assert generation.completion_tokens == len(expected) + 1
    assert len(stage.batches) == len(expected) + 2


@pytest.mark.parametrize("max_tokens", [None, 32_000])
def test_the_limit_is_clamped_to_the_context(start, max_tokens):
    engine, _ = start(ctx=300, pages=3)
    generation = submit(engine, max_tokens=max_tokens)
    answer = ids(generation)
    assert answer == alone(PROMPT, 0, 297)
    assert EOS in answer
    assert generation.finish_reason == "length"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompt": []}, RequestError, "empty"),
        ({"prompt": [3, VOCAB]}, RequestError, "Token id 97 .* 0 to 96"),
        ({"prompt": [3, -1]}, RequestError, "Token id -1"),
        ({"prompt": [3, 2**70]}, RequestError, f"Token id {2**70}"),
        ({"prompt": [3.5]}, RequestError, "integers"),
        ({"prompt": [[3]]}, RequestError, "integers"),
        ({"prompt": "text"}, RequestError, "integers"),
        ({"prompt": [3] * 512}, ContextLengthError, "512 tokens"),
        ({"max_tokens": 0}, RequestError, "max_tokens"),
        ({"max_tokens": 2.5}, RequestError, "max_tokens"),
        ({"seed": "lucky"}, RequestError, "seed"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_harms_nothing(start, arguments, error, message):
    engine, _ = start()
    with pytest.raises(error, match=message):
        submit(engine, **arguments)
    assert ids(submit(engine, np.array(PROMPT), np.int8(0))) == alone(PROMPT, 0, 10)


def test_cancelling_stops_running_and_queued_requests(start):
    brake = Brake(step=3)
    engine, stage = start(slots=1, before_step=brake)
    with submit(engine, max_tokens=400) as running, submit(engine, [8, 9]) as queued:
        brake.wait()
    brake.open()
    assert ids(running) == alone(PROMPT, 0, 3)
    assert ids(queued) == []
    assert running.finish_reason == queued.finish_reason == "cancelled"
    assert len(stage.batches) == 4
    assert ids(submit(engine)) == alone(PROMPT, 0, 10)


def test_cancelling_stops_a_prefill_within_a_chunk(start):
    brake = Brake(step=1)
    engine, stage = start(before_step=brake)
    with submit(engine, [3] * 500) as generation:
        brake.wait()
    brake.open()
    assert ids(generation) == []
    engine.close()
    assert len(stage.batches) == 2


def test_non_finite_logits_fail_only_their_own_request(start):
    brake = Brake()
    engine, _ = start(poison=13, before_step=brake)
    good, bad = submit(engine), submit(engine, [13, 4])
    brake.open()
    with pytest.raises(EngineError, match="position 1 are NaN or infinite"):
        ids(bad)
    assert ids(good) == alone(PROMPT, 0, 10)
    assert engine.failure is None


def test_a_failed_step_fails_every_request_and_the_engine(start):
    brake = Brake(step=3)

    def fail(number):
        brake(number)
        if number == 3:
            raise RuntimeError("the device fell off the bus")

    engine, stage = start(slots=1, before_step=fail)
    running, queued = submit(engine), submit(engine)
    brake.wait()
    unseen = submit(engine)
    brake.open()
    assert [next(running).id, next(running).id] == alone(PROMPT, 0, 2)
    for generation in (running, running, queued, unseen):
        with pytest.raises(EngineError, match="fell off the bus"):
            ids(generation)
    assert "fell off the bus" in engine.failure
    with pytest.raises(EngineError, match="fell off the bus"):
        submit(engine)
    assert stage.closed.wait(PATIENCE)


def test_close_ends_open_requests_the_thread_and_the_stage():
    threads = set(threading.enumerate())
    engine, stage = build(ctx=2**20, pages=2**13, slots=1)
    running, queued = submit(engine, max_tokens=None), submit(engine)
    next(running)
    engine.close()
    engine.close()
    assert stage.closed.is_set()
    assert stage.in_flight == 0
    assert set(threading.enumerate()) <= threads
    for use in (lambda: ids(running), lambda: ids(queued), lambda: submit(engine)):
        with pytest.raises(EngineError, match="closed"):
            use()


def test_a_dropped_engine_finishes_its_requests_and_then_closes():
    brake = Brake()
    engine, stage = build(before_step=brake)
    generation = submit(engine)
    del engine
    brake.open()
    assert ids(generation) == alone(PROMPT, 0, 10)
    del generation
    assert stage.closed.wait(PATIENCE)


@pytest.mark.parametrize(
    ("chunk", "sizes"), [(None, [32, 32, 6]), (1000, [32, 32, 6]), (30, [30, 30, 10])]
)
def test_logits_are_fed_in_chunks_and_may_fill_the_context(start, chunk, sizes):
    engine, _ = start(ctx=70)
    prompt = list(range(70))
    parts = engine.logits(prompt, chunk)
    assert [len(part) for part in parts] == sizes
    assert list(chain(*parts)) == logits_alone(prompt)
    with pytest.raises(ContextLengthError):
        engine.logits([*prompt, 0], chunk)
    with pytest.raises(RequestError, match="chunk"):
        engine.logits(prompt, 0)


def test_preempted_logits_have_each_position_once():
    capacity = Capacity(ctx=512, chunk=32, slots=2, pages=5)
    brake = Brake()
    stage = FakeStage(capacity, before_step=brake)
    prompt = [position % VOCAB for position in range(380)]
    # Built by hand because `Engine.logits` blocks, and both must be queued before the first step.
    sequences = [
        Sequence(tokens=[3] * 120, limit=400, chunk=32, sampling=Sampling()),
        Sequence(tokens=prompt, limit=380, chunk=1, sampling=None),
    ]
    loop = StepLoop(stage, Scheduler(capacity), Inbox())
    requests = [Request(sequence=s, generation=Generation(0, loop.cancel)) for s in sequences]
    logits = {}
    requests[1].read_logits = logits.__setitem__
    for request in requests:
        loop.submit(request)
    brake.open()
    ids(requests[1].generation)
    loop.stop()
    assert sum(span.wants_logits and span.start == 0 for span in chain(*stage.batches)) == 2
    assert list(chain(*logits.values())) == logits_alone(prompt)


def test_tasks_share_one_thread_and_lose_nothing_to_a_timeout(start):
    brake = Brake()
    engine, _ = start(before_step=brake)

    async def read(generation):
        return [token.id async for token in generation]

    async def main():
        threads = threading.active_count()
        generations = [submit(engine, seed=seed) for seed in range(40)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(generations[0]), 0.001)
        readers = asyncio.gather(*map(read, generations))
        await asyncio.sleep(0)
        brake.open()
        answers = await asyncio.wait_for(readers, PATIENCE)
        assert threading.active_count() <= threads
        return answers

    assert asyncio.run(main()) == [alone(PROMPT, seed, 10) for seed in range(40)]


@pytest.mark.parametrize("seed", range(8))
def test_random_clients_on_a_small_pool_each_get_their_own_answer(start, seed):
    engine, _ = start(
        ctx=384, chunk=[3, 50][seed % 2], slots=4, pages=3 + seed // 2, devices=1 + seed % 3
    )

    def client(number):
        rng = random.Random(f"{seed} {number}")
        prompt = rng.choices(range(VOCAB), k=rng.choice([1, 100, 128, 250]))
        count, ignore_eos = rng.randint(1, 134), rng.random() < 0.7
        if rng.random() < 0.2:
            assert list(chain(*engine.logits(prompt, rng.randint(1, 9)))) == logits_alone(prompt)
            return
        expected = alone(prompt, number, count, ignore_eos=ignore_eos)
        if rng.random() < 0.3:
            expected = expected[: rng.randint(0, len(expected))]
            with submit(engine, prompt, number, count, ignore_eos) as generation:
                assert [next(generation).id for _ in expected] == expected
        else:
            assert ids(submit(engine, prompt, number, count, ignore_eos)) == expected

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(client, range(24)))
    ids(submit(engine))  # by its end, every earlier cancellation has been seen
    scheduler = engine._loop._scheduler
    assert (scheduler.free_slots, scheduler.free_pages) == (4, engine.capacity.pages)
