"""The verify loop and its controller, over the fake stage that checks every span."""

import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from finback.core.batch import LAST_SAMPLED
from finback.core.placement import Capacity
from finback.core.sampling import Sampling
from finback.engine.engine import Engine
from finback.engine.speculation.costs import StepCosts
from finback.engine.speculation.ngram import INDEXED_AT_ONCE, NgramDrafter
from finback.engine.speculation.settings import Speculation
from support.caching import Cached, finished, text
from support.fake_stage import EOS, VOCAB, Brake, FakeStage, Flaky, alone
from support.marks import seeds
from support.speculating import ACCURACIES, blurred, knowing, speculate
from support.waiting import eventually


def whole(prompt, count, seed=0):
    return prompt + alone(prompt, seed, count)


@pytest.mark.parametrize("accuracy", ACCURACIES.values())
@seeds(8, quick=3)
def test_random_traffic_with_preemption_and_a_cache(seed, accuracy):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 120, 127, 128, 250]) for _ in range(12)]
    asked = [(text(n, length), rng.randint(1, 384 - length)) for n, length in enumerate(lengths)]
    texts = [whole(prompt, 384) for prompt, _ in asked]
    sizes = {"slots": rng.choice([1, 3, 12]), "pages": rng.choice([3, 5, 40])}
    with Cached(ctx=384, chunk=rng.choice([5, 64]), devices=1 + seed % 2, **sizes) as cached:
        speculate(cached.engine, knowing(texts, accuracy, VOCAB))
        for generation in [cached.submit(prompt, count) for prompt, count in asked]:
            finished(generation)
        for (prompt, count), full in zip(asked, texts, strict=True):  # from what they saved
            cached.ask(full[: min(len(prompt) + count, 383)])
        assert cached.stats().drafted_tokens > 0
        eventually(lambda: cached.stats().used_pages == 0)
    for batch in cached.stage.batches:
        num_tokens = sum(len(span.tokens) for span in batch)
        drafts = sum(span.drafts for span in batch)
        if drafts:
            assert num_tokens - drafts == len(batch)
            assert num_tokens <= 64


@pytest.mark.parametrize(("num_seqs", "largest"), [(2, 16), (8, 64), (20, 64)])
def test_several_sequences_all_draft_and_fill_a_step_to_64_tokens(num_seqs, largest):
    prompts, brake = [text(n, 3) for n in range(num_seqs)], Brake()
    with Cached(slots=num_seqs, before_step=brake) as cached:
        speculate(cached.engine, knowing([whole(each, 100) for each in prompts], 1, VOCAB))
        generations = [cached.submit(prompt, 100) for prompt in prompts]
        brake.open()
        for generation in generations:
            finished(generation)
    steps = cached.stage.decode_steps
    assert max(sum(len(span.tokens) for span in batch) for batch in steps) == largest
    assert max(sum(span.drafts > 0 for span in batch) for batch in steps) == num_seqs


@pytest.mark.parametrize(
    ("drafts", "reply_tokens", "cached_tokens"),
    [("wrong", 1, 0), ("right", 1, 0), ("right", 7, 128)],
)
def test_a_snapshot_inside_a_verification_counts_only_if_accepted(
    drafts, reply_tokens, cached_tokens
):
    """The request ends in its first verification, so no later save can replace a bad one."""
    prompts = (text(seed, 122) for seed in range(10_000))
    prompt = next(p for p in prompts if len(alone(p, 0, 8, ignore_eos=False)) == reply_tokens)
    full = whole(prompt, 40)
    with Cached() as cached:
        speculate(cached.engine, knowing([full], ACCURACIES[drafts], VOCAB))
        assert cached.ask(prompt, 40, ignore_eos=False).finish_reason == "stop"
        _prefill, (verification,) = cached.stage.batches
        assert (verification.drafts, verification.saves) == (7, ((0, 128),))
        assert cached.ask(full[:140], 5).cached_tokens == cached_tokens


@pytest.mark.parametrize("accuracy", ACCURACIES.values())
def test_a_reply_that_goes_on_past_rejected_drafts_is_cached(accuracy):
    prompt = text(0, 122)
    full = whole(prompt, 40)
    with Cached() as cached:
        speculate(cached.engine, knowing([full], accuracy, VOCAB))
        cached.ask(prompt, 40)
        assert any(span.drafts and span.saves for (span,) in cached.stage.batches)
        assert cached.ask(full[:140], 5).cached_tokens == 128


def test_an_end_among_accepted_drafts_ends_the_answer():
    prompts = [text(seed, 9) for seed in range(12)]
    with Cached() as cached:
        speculate(cached.engine, knowing([whole(each, 300) for each in prompts], 1, VOCAB))
        generations = [cached.ask(prompt, 300, ignore_eos=False) for prompt in prompts]
        assert sum(each.finish_reason == "stop" for each in generations) > 8
        assert cached.stats().sampled_tokens == sum(g.completion_tokens for g in generations)


def test_a_worker_lost_during_verifications():
    prompts = [text(seed, 100 + seed) for seed in range(3)]
    with Cached(stage=lambda capacity: Flaky(capacity, {5, 9, 20}), devices=2) as cached:
        speculate(cached.engine, knowing([whole(each, 200) for each in prompts], 0.8, VOCAB))
        for generation in [cached.submit(prompt, 200) for prompt in prompts]:
            finished(generation)
        assert cached.stage.steps > 20


@pytest.fixture
def decode(monkeypatch):
    """On a simulated clock. Gives the speed relative to plain decoding, and the batches."""
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr("finback.engine.loop.time", clock)

    class Timed(FakeStage):
        def step(self, batch, **options):
            num_tokens = sum(len(span.tokens) for span in batch)
            clock.now += self.cost(num_tokens)
            if any(span.propose for span in batch):
                clock.now += 1.2
            if not self.in_flight:  # no other step hides the launch
                clock.now += 0.5
            return super().step(batch, **options)

    def run(speculation, cost, count, num_seqs, proposing):
        capacity, brake = Capacity(ctx=1024, chunk=64, slots=16, pages=128), Brake()
        stage, rng = Timed(capacity, before_step=brake), random.Random(0)
        stage.cost = cost
        stage.drafter = lambda known, seed: blurred(alone(known, seed, 5), proposing, VOCAB, rng)
        began = clock.now
        engine = Engine(stage, capacity, vocab=VOCAB, eos=EOS, speculation=speculation)
        with closing(engine):
            options = {"max_tokens": count, "ignore_eos": True}
            generations = [engine.submit([2 + n], Sampling(), **options) for n in range(num_seqs)]
            brake.open()
            for n, generation in enumerate(generations):
                assert [token.id for token in generation] == alone([2 + n], 0, count)
        return clock.now - began, stage.batches

    def decode(
        *,
        host_accuracy=0.0,
        proposing=None,
        cost=lambda num_tokens: 3.7 + num_tokens,
        count=128,
        num_seqs=1,
    ):
        texts = [whole([2 + n], count) for n in range(num_seqs)]
        settings = knowing(
            texts, host_accuracy, VOCAB, None, proposed=0 if proposing is None else 5
        )
        plain, _ = run(None, cost, count, num_seqs, None)
        seconds, batches = run(settings, cost, count, num_seqs, proposing)
        return plain / seconds, batches

    return decode


def test_wrong_drafts_cost_nothing_and_decodes_still_run_ahead(decode):
    speed, batches = decode(host_accuracy=0)
    assert speed == pytest.approx(1)
    assert all(batch[0].tokens == (LAST_SAMPLED,) for batch in batches[2:])


def test_a_drafter_that_is_never_right_is_probed_ever_more_rarely(decode):
    speed, batches = decode(proposing=0, count=512)
    probes = [number for number, (span,) in enumerate(batches) if span.propose]
    assert 3 <= len(probes) <= 6
    assert sum(span.drafts > 0 for (span,) in batches) <= 2
    assert speed > 0.99
    assert decode(proposing=0)[0] > 0.985


@pytest.mark.parametrize(
    ("source", "min_speed"),
    [
        ({"host_accuracy": 1}, 2.5),
        ({"host_accuracy": 0.85}, 1.3),
        ({"proposing": 1}, 2),
        ({"proposing": 0.85}, 1.4),
        ({"host_accuracy": 1, "num_seqs": 3}, 1.35),
        ({"host_accuracy": 1, "num_seqs": 12, "cost": lambda num_tokens: 20 + num_tokens / 4}, 2),
    ],
)
def test_good_drafts_are_used(decode, source, min_speed):
    assert decode(count=256, **source)[0] > min_speed


@pytest.mark.parametrize("accuracy", [0.2, 0.4, 0.6, 0.8])
@pytest.mark.parametrize("source", ["host_accuracy", "proposing"])
@pytest.mark.parametrize(
    "cost", [lambda num_tokens: 3.7 + num_tokens, lambda num_tokens: 20.0 * num_tokens]
)
def test_middling_drafts_or_costly_tokens_lose_little(decode, cost, source, accuracy):
    assert decode(cost=cost, count=512, **{source: accuracy})[0] > 0.95


def test_sequences_and_drafts_are_not_taken_for_each_other():
    costs = StepCosts()
    for _ in range(3):
        costs.record(1, 0, False, 1.0)
        costs.record(1, 5, False, 1.5)
    assert not costs.knows(6)
    for _ in range(5):
        costs.record(6, 0, False, 6.0)
    assert costs.relative(1, 5, False) == 1.5
    assert costs.relative(6, 0, False) == 1


def test_the_ngram_drafter_continues_the_source_that_it_is_copying():
    tokens = [1, 2, 3, 4, 5, 6, 7, 8, 0, 3, 4, 5, 9, 9, 1, 2]
    ngram = NgramDrafter(tokens)
    assert not ngram.draft(3)
    tokens.append(3)
    assert ngram.draft(3) == [4, 5, 6]
    tokens += [4, 5]
    assert ngram.draft(3) == [6, 7, 8]
    tokens += [9, 9, 9, 9]
    assert ngram.draft(4) == [9, 9, 9, 9]


def test_the_ngram_drafter_indexes_a_long_prompt_a_piece_at_a_time():
    tokens = random.Random(0).choices(range(129_280), k=5 * INDEXED_AT_ONCE)
    tokens += tokens[-50:-47]
    ngram = Speculation().host_drafter(tokens)
    assert [list(ngram.draft(2)) for _ in range(6)] == [[]] * 4 + [tokens[-50:-48]] * 2


@pytest.mark.parametrize("source", [{"host_accuracy": 1}, {"proposing": 1}, {"proposing": 0.85}])
def test_the_controller_keeps_a_step_in_flight_through_good_drafts(decode, source):
    verifications = [span for (span,) in decode(count=512, **source)[1] if span.drafts]
    assert sum(span.runs_ahead for span in verifications) > 0.7 * len(verifications)
