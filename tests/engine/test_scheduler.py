"""The scheduler's policy, driven step by step as the loop drives it, with no threads."""

import random

import pytest

from finback.core.batch import LAST_SAMPLED, pages_for
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine.scheduler import Scheduler
from finback.engine.sequence import Sequence
from support.fake_stage import VOCAB, FakeStage, alone


class Driver:
    def __init__(self, devices=1, **sizes):
        self.capacity = Capacity(**{"ctx": 1024, "chunk": 64, "slots": 4, "pages": 32} | sizes)
        self.scheduler = Scheduler(self.capacity, devices)
        self.stage = FakeStage(self.capacity, devices=devices)
        self.prompts = {}
        self.open = []
        self.starts = []
        self._in_flight = []

    def add(self, length, count):
        seed = len(self.prompts)
        prompt = random.Random(seed).choices(range(VOCAB), k=length)
        sequence = Sequence(
            tokens=list(prompt),
            limit=length + count,
            chunk=self.capacity.chunk,
            sampling=Sampling(seed=seed),
        )
        self.prompts[sequence] = prompt
        self.open.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.open.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self):
        spans = self.scheduler.schedule()
        assert all(sequence in self.open for sequence in spans)
        assert spans or self._in_flight or not self.open, "the scheduler is stuck"
        self.starts += [sequence for sequence, span in spans.items() if span.start == 0]
        if spans:
            self._in_flight.append((spans, self.stage.step(list(spans.values()))))
        if len(self._in_flight) > (self.scheduler.devices if spans else 0):
            sequences, future = self._in_flight.pop(0)
            for sequence, result in zip(sequences, future.result(), strict=True):
                if sequence in self.open and result.tokens:
                    sequence.accept(result.tokens[0].id)
                    if len(sequence.tokens) == sequence.limit:
                        self.end(sequence)
        return spans

    def finish(self):
        while self.open:
            self.step()
        for sequence, prompt in self.prompts.items():
            answer = sequence.tokens[len(prompt) :]
            assert answer == alone(prompt, sequence.sampling.seed, len(answer))
        assert self.scheduler.free_slots == self.capacity.slots
        assert self.scheduler.free_pages == self.capacity.pages

    def shapes(self):
        return [[len(span.tokens) for span in batch] for batch in self.stage.batches]


def test_a_lone_prompt_gets_full_chunks_and_no_step_beyond_its_limit():
    driver = Driver()
    driver.add(200, 3)
    driver.finish()
    assert driver.shapes() == [[64], [64], [64], [8], [1], [1]]
    spans = [batch[0] for batch in driver.stage.batches]
    assert [span.sampling is not None for span in spans] == [False] * 3 + [True] * 3
    assert [span.tokens for span in spans[-2:]] == [(LAST_SAMPLED,)] * 2


def test_decodes_go_on_beside_a_long_prefill():
    driver = Driver()
    driver.add(4, 5)
    driver.add(4, 5)
    driver.step()
    driver.add(130, 1)
    driver.finish()
    assert driver.shapes() == [[4, 4], [1, 1, 62], [1, 1, 62], [1, 1, 6], [1, 1]]


def test_with_two_devices_decodes_alternate_and_a_prefill_is_in_every_step():
    driver = Driver(devices=2)
    first, second = driver.add(4, 9), driver.add(4, 9)
    driver.step()
    prompt = driver.add(300, 1)
    assert [list(driver.step()) for _ in range(4)] == [[first, prompt], [second, prompt]] * 2
    driver.finish()


def test_a_slot_is_reused_in_the_very_next_step():
    driver = Driver(slots=1)
    driver.add(3, 2)
    driver.add(5, 2)
    driver.finish()
    assert driver.shapes() == [[3], [1], [5], [1]]


def test_pages_are_taken_as_a_sequence_grows_and_the_tuple_is_kept_meanwhile():
    driver = Driver()
    driver.add(200, 200)
    driver.finish()
    spans = [batch[0] for batch in driver.stage.batches]
    assert all(len(span.pages) == pages_for(max(span.end, 200)) for span in spans)
    assert len({id(span.pages) for span in spans}) == 3


def test_the_youngest_is_preempted_and_resumes_before_later_arrivals():
    driver = Driver(ctx=384, pages=3, slots=2)
    old, young, late = driver.add(100, 200), driver.add(100, 200), driver.add(10, 2)
    driver.finish()
    assert driver.starts == [old, young, young, late]
    assert len(old.tokens) == len(young.tokens) == 300


def test_a_preempted_sequence_is_not_recomputed_before_its_tokens_are_read():
    driver = Driver(ctx=384, pages=3, chunk=256)
    _, young = driver.add(128, 2), driver.add(128, 10)
    assert [len(driver.scheduler.schedule()) for _ in range(3)] == [2, 1, 0]
    young.accept(7)
    span = driver.scheduler.schedule()[young]
    assert (span.start, span.end, span.tokens[-1]) == (0, 129, 7)


def test_a_prompt_waits_rather_than_take_the_page_that_a_running_sequence_needs_next():
    driver = Driver(ctx=384, pages=3)
    first, second = driver.add(127, 10), driver.add(250, 10)
    driver.finish()
    assert driver.starts == [first, second]


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_gives_each_sequence_its_own_answer_and_leaks_nothing(seed):
    rng = random.Random(seed)
    ctx = rng.choice([130, 256, 400, 640])
    driver = Driver(
        devices=[1, 1, 2, 4][seed % 4],
        ctx=ctx,
        chunk=rng.choice([1, 3, 17, 128, 1000]),
        slots=rng.randint(1, 6),
        pages=pages_for(ctx) + rng.choice([0, 1, 3]),
    )
    cancelled = set()
    while len(driver.prompts) < 12:
        if rng.random() < 0.1:
            length = rng.choice([1, 127, 128, 129, ctx - 1, rng.randrange(1, ctx)])
            driver.add(length, rng.randint(1, ctx - length))
        if driver.open and rng.random() < 0.02:
            victim = rng.choice(driver.open)
            cancelled.add(victim)
            driver.end(victim)
        driver.step()
    driver.finish()
    assert all(len(s.tokens) == s.limit for s in driver.prompts if s not in cancelled)


def test_decodes_and_short_prompts_get_past_a_long_prompt():
    scheduler = Scheduler(Capacity(ctx=1024, chunk=64, slots=8, pages=64))
    long, longer, medium, short, another = sequences = [
        Sequence(tokens=[5] * length, limit=1024, chunk=64, sampling=Sampling())
        for length in (500, 600, 100, 20, 20)
    ]
    for each in sequences:
        scheduler.add(each)

    def num_tokens():
        return {each: len(span.tokens) for each, span in scheduler.schedule().items()}

    assert num_tokens() == {short: 20, another: 12, long: 32}
    assert num_tokens() == {short: 1, another: 8, medium: 24, long: 31}
    assert longer.num_computed == 0
