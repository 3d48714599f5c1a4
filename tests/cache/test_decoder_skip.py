"""Prompts skip V4.1's decoder, and nothing is sampled, scored or saved before it is exact again."""

import random
from functools import partial

import pytest

from support.caching import Cached, finished, text
from support.fake_stage import Brake, FakeStage, Flaky

LEAD = 256  # with which the regular snapshots are 4,096 apart


class Skipping(FakeStage):
    """Follows how far each slot's decoder has run, and counts the tokens that skipped it."""

    def __init__(self, capacity, **behaviour):
        super().__init__(capacity, **behaviour)
        self.skipped = 0
        self._exact_from = {}

    def _run(self, span, number):
        if span.restore or not span.start:
            self._exact_from[span.slot] = 0
        if span.skips_decoder:
            self._exact_from[span.slot] = span.end + LEAD
            self.skipped += len(span.tokens)
        needed = [end for _, end in span.saves] + [span.end - span.drafts] * bool(span.sampling)
        needed += [span.start] * bool(span.wants_logits or span.scoring)
        assert all(position >= self._exact_from[span.slot] for position in needed)
        return super()._run(span, number)


class LosingAWorker(Flaky):
    def resume(self):
        self.inner = Skipping(self.capacity, devices=2)


def engine(**options):
    return Cached(stage=partial(Skipping, devices=2), devices=2, decoder_lead=LEAD, **options)


def test_the_decoder_runs_only_before_each_snapshot_and_the_end():
    prompt = text(0, 9000)
    with engine() as cached:
        cached.ask(prompt)
        assert cached.stage.skipped == 9000 - 3 * LEAD - 9000 % 128
        assert cached.ask(prompt[:8500] + text(1, 9)).cached_tokens == 8192
        assert cached.ask(prompt[:4200] + text(1, 9)).cached_tokens == 4096
        assert cached.ask(prompt + text(1, 9)).cached_tokens == 8960


def test_a_prompt_that_one_step_holds_is_not_split():
    with engine() as cached:
        cached.ask(text(0, 512))
        assert [len(batch[0].tokens) for batch in cached.stage.prompt_steps] == [512]


@pytest.mark.parametrize(("shared", "reused"), [(2100, 0), (2200, 0), (2310, 2304), (3000, 2944)])
def test_a_newcomer_gets_a_snapshot_only_where_one_can_still_be_exact(shared, reused):
    """It comes when the first prompt has skipped the decoder up to 2,048."""
    prompt, brake = text(0, 4000), Brake(3)
    with Cached(stage=partial(Skipping, before_step=brake), decoder_lead=LEAD) as cached:
        first = cached.submit(prompt)
        brake.wait()
        second = cached.submit(prompt[:shared] + text(1, 9))
        brake.open()
        finished(first)
        assert finished(second).cached_tokens == reused


@pytest.mark.parametrize(("death", "resumed"), [(4, 0), (15, 4096)])
def test_after_a_lost_worker_a_prompt_resumes_from_its_last_snapshot(death, resumed):
    def stage(capacity):
        losing = LosingAWorker(capacity, {death})
        losing.resume()
        return losing

    with Cached(stage=stage, devices=2, decoder_lead=LEAD) as cached:
        cached.ask(text(0, 8000), 3)
        assert cached.stage.batches[death - 1][0].skips_decoder
        assert cached.stage.inner.batches[0][0].start == resumed


@pytest.mark.parametrize("seed", range(4))
def test_prompts_that_share_prefixes_and_preempt_each_other_are_each_answered_as_alone(seed):
    rng, prompts = random.Random(seed), [text(seed, 1500)]
    with engine(ctx=4096, pages=48, chunk=rng.choice([100, 300, 512])) as cached:
        generations = []
        for number in range(12):
            shared = rng.choice(prompts)[: rng.randrange(2000)]
            prompts.append(shared + text(f"{seed} {number}", rng.randrange(1, 1500)))
            generations.append(cached.submit(prompts[-1], rng.choice([1, 5, 140]), number))
            if rng.random() < 0.2:
                finished(generations.pop(rng.randrange(len(generations))))
        for generation in generations:
            finished(generation)
        assert cached.stage.skipped > 0
        assert cached.stats().cached_tokens > 0
