"""The scheduler's policy, driven step by step as the loop drives it, with no threads."""

import random
from collections import deque

import pytest

from finback.core.batch import pages_for
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine.scheduler import Scheduler
from finback.engine.sequence import Sequence
from support.fake_stage import VOCAB, FakeStage, alone
from support.marks import seeds


class Driver:
    def __init__(self, devices=1, lag=2, **sizes):
        self.capacity = Capacity(**{"ctx": 1024, "chunk": 64, "slots": 4, "pages": 32} | sizes)
        self.scheduler = Scheduler(self.capacity, devices)
        self.stage = FakeStage(self.capacity, devices=devices, lag=lag)
        self.prompts = {}
        self.open = []
        self.starts = []
        self._decodes, self._chunks = deque(), deque()

    def add(self, length, count, **options):
        seed = len(self.prompts)
        prompt = random.Random(seed).choices(range(VOCAB), k=length)
        sequence = Sequence(
            tokens=list(prompt),
            limit=length + count,
            chunk=self.capacity.chunk,
            sampling=Sampling(seed=seed),
            **options,
        )
        self.prompts[sequence] = prompt
        self.open.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.open.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self):
        """Launch a step of each kind and read those that are due. Returns the prompt step."""
        scheduler, depth = self.scheduler, self.scheduler.devices
        scheduler.update()
        decodes = self._launch(scheduler.plan_decodes(), self._decodes)
        chunks = {}
        if len(self._chunks) <= depth:
            chunks = self._launch(scheduler.plan_prompts(), self._chunks)
        assert self._decodes or self._chunks or not self.open, "the scheduler is stuck"
        decoding = bool(self._decodes)
        if len(self._decodes) > (depth if decodes else 0):
            self._read(self._decodes)
        wait = not decoding and len(self._chunks) > (depth if chunks else 0)
        if self._chunks and (wait or self._chunks[0][1].done()):
            self._read(self._chunks)
        return chunks

    def run_until(self, condition, max_steps=10_000):
        """Returns the number of steps that were launched meanwhile."""
        before = len(self.stage.batches)
        while not condition():
            assert len(self.stage.batches) - before < max_steps
            self.step()
        return len(self.stage.batches) - before

    def _launch(self, spans, in_flight):
        assert all(sequence in self.open for sequence in spans)
        self.starts += [sequence for sequence, span in spans.items() if span.start == 0]
        if spans:
            future = self.stage.step(list(spans.values()), background=in_flight is self._chunks)
            in_flight.append((spans, future))
        return spans

    def _read(self, in_flight):
        sequences, future = in_flight.popleft()
        for sequence, result in zip(sequences, future.result(), strict=True):
            if sequence in self.open and result.tokens:
                sequence.accept(result.tokens[0].id)
            self.scheduler.read(sequence)
            if sequence in self.open and len(sequence.tokens) == sequence.limit:
                self.end(sequence)

    def finish(self):
        while self.open or self._decodes or self._chunks:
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
    assert [span.runs_ahead for span in spans[-2:]] == [False, True]


def test_with_two_devices_decodes_alternate_beside_a_prefill():
    driver = Driver(devices=2)
    first, second = driver.add(4, 30), driver.add(4, 30)
    driver.run_until(lambda: first.progress.decoding)
    slots = [first.slot, second.slot]
    driver.add(300, 1)
    driver.finish()
    decodes = [[span.slot for span in batch] for batch in driver.stage.decode_steps]
    assert decodes[:20] == [[slot] for slot in slots] * 10
    assert [len(batch[0].tokens) for batch in driver.stage.prompt_steps] == [4, 64, 64, 64, 64, 44]


def test_a_cancelled_prompt_keeps_its_slot_and_pages_until_its_steps_are_read():
    driver = Driver(lag=40, ctx=384, pages=4)
    decoding = driver.add(120, 100)
    driver.run_until(lambda: decoding.progress.decoding)
    cancelled = driver.add(100, 1)
    driver.step()
    driver.end(cancelled)
    free = driver.scheduler.free_slots, driver.scheduler.free_pages
    driver.finish()  # the decode takes a page meanwhile, which must not be the prompt's
    assert free == (2, 2)


def test_a_decode_waits_for_the_pages_of_a_preempted_prompt_and_preempts_nobody_else():
    driver = Driver(lag=200, ctx=512, pages=6, chunk=256)
    first, _ = driver.add(120, 150), driver.add(120, 150)
    driver.run_until(lambda: first.progress.decoding)
    driver.add(250, 5)
    driver.finish()
    assert driver.scheduler.preemptions == 1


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
    _, young = driver.add(128, 3), driver.add(127, 10)
    driver.finish()
    again = driver.stage.prompt_steps[-1][0]
    assert (again.start, list(again.tokens)) == (0, young.tokens[:129])


def test_a_prompt_waits_rather_than_take_the_page_that_a_running_sequence_needs_next():
    driver = Driver(ctx=384, pages=3)
    first, second = driver.add(127, 10), driver.add(250, 10)
    driver.finish()
    assert driver.starts == [first, second]


@seeds(60, quick=15)
def test_random_traffic_gives_each_sequence_its_own_answer_and_leaks_nothing(seed):
    rng = random.Random(seed)
    ctx = rng.choice([130, 256, 400, 640])
    driver = Driver(
        devices=[1, 1, 2, 4][seed % 4],
        lag=rng.choice([0, 2, 30]),
        ctx=ctx,
        chunk=rng.choice([1, 3, 17, 128, 1000]),
        slots=rng.randint(1, 6),
        pages=pages_for(ctx) + rng.choice([0, 1, 3]),
    )
    cancelled = set()
    while len(driver.prompts) < 12:
        if rng.random() < 0.1:
            length = rng.choice([1, 127, 128, 129, ctx - 1, rng.randrange(1, ctx)])
            shares = {"priority": rng.choice([0, 0, 1]), "group": rng.choice([None, "a", "a", "b"])}
            driver.add(length, rng.randint(1, ctx - length), **shares)
        if driver.open and rng.random() < 0.02:
            victim = rng.choice(driver.open)
            cancelled.add(victim)
            driver.end(victim)
        driver.step()
    driver.finish()
    assert all(len(s.tokens) == s.limit for s in driver.prompts if s not in cancelled)


def test_short_prompts_get_past_a_long_prompt():
    scheduler = Scheduler(Capacity(ctx=1024, chunk=64, slots=8, pages=64))
    long, longer, medium, short, another = sequences = [
        Sequence(tokens=[5] * length, limit=1024, chunk=64, sampling=Sampling())
        for length in (500, 600, 100, 20, 20)
    ]
    for each in sequences:
        scheduler.add(each)

    def num_tokens():
        scheduler.update()
        return {each: len(span.tokens) for each, span in scheduler.plan_prompts().items()}

    assert num_tokens() == {short: 20, another: 12, long: 32}
    assert num_tokens() == {another: 8, medium: 24, long: 32}
    assert longer.progress.prefilled == 0


def answered(sequence):
    return lambda: len(sequence.tokens) == sequence.limit


@pytest.mark.parametrize("prompt_tokens", [10, 200])
def test_a_chat_does_not_wait_for_a_request_whose_128_long_answers_hold_every_slot(prompt_tokens):
    driver = Driver(lag=0)
    crowd = [driver.add(prompt_tokens, 500, group="crowd") for _ in range(128)]
    for _ in range(3):
        driver.step()
    chat = driver.add(100, 10)
    assert driver.run_until(answered(chat)) <= 30
    assert driver.scheduler.preemptions == 1
    for sequence in crowd[5:]:
        driver.end(sequence)
    driver.finish()


def test_a_chat_gets_pages_from_a_request_that_holds_them_all():
    driver = Driver(ctx=512, pages=8, slots=8, lag=0)
    crowd = [driver.add(100, 400, group="crowd") for _ in range(4)]
    driver.run_until(lambda: len(crowd[-1].tokens) > 130)
    assert driver.run_until(answered(driver.add(100, 10))) <= 30
    driver.finish()


def test_requests_take_turns_for_a_slot():
    driver = Driver(slots=1)
    for group in "aaaabbc":
        driver.add(5, 2, group=group)
    driver.finish()
    assert "".join(each.group for each in driver.starts) == "abcabaa"


def test_requests_take_turns_for_prompt_tokens():
    driver = Driver(slots=8)
    for group in "aaaa":
        driver.add(128, 1, group=group)
    driver.step()
    driver.add(128, 1, group="b")
    driver.finish()
    assert "".join(each.group for each in driver.starts) == "abaaa"


@pytest.mark.parametrize("slots", [1, 8])
def test_lower_priority_values_go_first(slots):
    driver = Driver(slots=slots)
    for priority in (3, -1, 0, 2, -1):
        driver.add(64, 2, priority=priority)
    driver.finish()
    assert [each.priority for each in driver.starts] == [-1, -1, 0, 2, 3]


def test_the_highest_priority_value_is_preempted_though_it_is_older():
    driver = Driver(ctx=384, pages=3, slots=2)
    old = driver.add(100, 200, priority=1)
    driver.step()
    young = driver.add(100, 200)
    driver.finish()
    assert driver.starts == [old, young, old]


@pytest.mark.parametrize(("length", "priority"), [(10, 9), (900, 9), (900, 0)])
@pytest.mark.parametrize("queued", [True, False])
def test_nobody_starves_under_a_flood(length, priority, queued):
    driver = Driver(slots=8, lag=0)
    if queued:
        for _ in range(12):
            driver.add(64, 1)
    sequence = driver.add(length, 3, priority=priority)

    def flood():
        driver.add(64, 1)
        return answered(sequence)()

    driver.run_until(flood, max_steps=400)


def test_cancelling_a_queued_sequence_does_not_search_the_queue():
    comparisons = []

    class Counted(Sequence):
        __hash__ = Sequence.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return self is other

    scheduler = Scheduler(Capacity(ctx=128, chunk=64, slots=1, pages=1))
    sequences = [
        Counted(tokens=[5], limit=9, chunk=64, sampling=Sampling(), group=number % 2 or None)
        for number in range(2000)
    ]
    for sequence in sequences:
        scheduler.add(sequence)
    for sequence in reversed(sequences):
        scheduler.remove(sequence)
    assert scheduler.waiting == 0
    assert len(comparisons) <= len(sequences)
