"""A decode is launched before the last is read: under a logits edit, and behind a verification."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import pytest

from finback import EngineError
from finback.core.batch import LAST_PROPOSED, PAGE_TOKENS
from finback.engine.logits_processor import LogitsProcessor
from support.caching import Cached, finished, text
from support.fake_stage import VOCAB, Brake, FakeStage, Flaky, alone
from support.speculating import ACCURACIES, Steered, blurred, knowing, speculate


class Parity:
    """Allows odd tokens after an even one, and any token after an odd one."""

    def __init__(self):
        self.last = 0

    def allowed(self):
        return None if self.last % 2 else b"\xaa" * 13

    def advance(self, token):
        self.last = token


def processor_for(kind):
    constraint = Parity() if kind == "mask" else None
    penalty = 0.3 if kind == "penalty" else 0
    return LogitsProcessor(
        constraint=constraint,
        frequency_penalty=penalty,
        repetition_penalty=1.2 if kind == "repetition" else 1,
        min_tokens=30 if kind == "min_tokens" else 0,
        end_tokens=range(0, VOCAB, 2),
        vocab=VOCAB,
    )


def submit(cached, kind, prompt, count):
    generation = cached.submit(prompt, count, logits_processor=processor_for(kind))
    generation.reply = alone(prompt, 0, count, processor=processor_for(kind))
    return generation


def late_edits(stage):
    return [span.late_edit for span in chain(*stage.batches) if span.late_edit]


@pytest.mark.parametrize(
    "kinds", [["mask"], ["penalty"], ["repetition", "min_tokens"], ["plain", "mask", "penalty"]]
)
def test_masked_and_penalised_requests_get_100_tokens_in_100_decode_steps(kinds):
    brake = Brake()
    with Cached(before_step=brake) as cached:
        cached.submit([5])
        brake.wait()
        generations = [submit(cached, kind, text(kind, 60), 101) for kind in kinds]
        brake.open()
        for generation in generations:
            finished(generation)
    assert [len(batch) for batch in cached.stage.decode_steps] == [len(kinds)] * 100
    assert all(span.runs_ahead for span in chain(*cached.stage.decode_steps[1:]))


@pytest.mark.parametrize(
    "ending", ["cancel", "close", "failed launch", "failed read", "bad constraint"]
)
def test_every_late_edit_is_settled_however_a_request_ends(ending):
    brake, processor = Brake(step=5), processor_for("mask")
    edits = []

    def fail():
        raise RuntimeError("the device fell off the bus")

    class Failing(FakeStage):
        def step(self, batch, **options):
            edits.extend(span.late_edit for span in batch if span.late_edit)
            future = super().step(batch, **options)
            if ending == "failed launch" and len(self.batches) > 5:
                fail()
            if ending == "failed read" and len(self.batches) > 5:
                return replace(future, wait=fail)
            return future

    with Cached(stage=lambda capacity: Failing(capacity, before_step=brake)) as cached:
        generation = cached.submit([5], 1000, logits_processor=processor)
        brake.wait()
        if ending == "cancel":
            generation.cancel()
        elif ending == "bad constraint":
            processor.advance = None
        brake.open()
        if ending == "close":
            cached.close()
        with suppress(EngineError):
            list(generation)
    assert len(edits) >= 3
    assert all(edit.done() for edit in edits)


@pytest.mark.parametrize("seed", range(12))
def test_late_edits_through_preemptions_drafts_and_lost_workers(seed):
    rng = random.Random(seed)
    deaths = set(range(rng.randint(3, 40), 10**4, 97))
    sizes = {"ctx": 384, "pages": rng.choice([3, 5, 20]), "chunk": 64, "devices": 1 + seed % 2}
    asked = [(kind, text(n, 100)) for n, kind in enumerate(["plain", "mask", "penalty"] * 2)]
    texts = [p + alone(p, 0, 170, processor=processor_for(kind)) for kind, p in asked]
    with Cached(stage=lambda capacity: Flaky(capacity, deaths), **sizes) as cached:
        speculate(cached.engine, knowing(texts, 0.8, VOCAB, forced=[None, 3][seed % 3 == 0]))
        for generation in [submit(cached, kind, prompt, 170) for kind, prompt in asked]:
            finished(generation)
    assert late_edits(cached.stage) or seed % 3 == 0
    assert all(edit.done() for edit in late_edits(cached.stage))


@pytest.mark.parametrize("accuracy", ACCURACIES.values())
@pytest.mark.parametrize("source", ["host", "model"])
@pytest.mark.parametrize("devices", [1, 2])
def test_forced_verifications_run_ahead_except_at_page_boundaries(source, accuracy, devices):
    prompt, rng = text(0, 9), random.Random(0)
    with Cached(devices=devices) as cached:
        cached.stage.drafter = lambda known, _: blurred(alone(known, 0, 5), accuracy, VOCAB, rng)
        if source == "host":
            speculate(cached.engine, knowing([prompt + alone(prompt, 0, 320)], accuracy, VOCAB, 5))
        else:
            speculate(cached.engine, Steered(proposed=5, forced=5))
        cached.ask(prompt, 300)
        stats = cached.stats()
        assert cached.ask([*prompt, *alone(prompt, 0, 300)]).cached_tokens == 256
    spans = list(chain(*cached.stage.decode_steps))
    waited = [span.start for span in spans[1:] if not span.runs_ahead]
    assert all((start + 11) % PAGE_TOKENS <= 17 or start > 300 for start in waited)
    assert sum(span.rewinds for span in spans) > 0.7 * len(spans)
    assert any(LAST_PROPOSED in span.drafted for span in spans) == (source == "model")
    if accuracy == 1:
        assert stats.accepted_tokens >= 0.95 * stats.drafted_tokens > 200


def test_logits_that_are_not_finite_fail_a_request_that_runs_ahead_of_its_verification():
    prompt, brake = [13, *text(0, 8)], Brake(step=4)
    with Cached(before_step=brake) as cached:
        speculate(cached.engine, knowing([prompt + alone(prompt, 0, 99)], 0, VOCAB))
        generation = cached.submit(prompt, 99)
        brake.wait()
        cached.stage.poison = 13
        brake.open()
        with pytest.raises(EngineError, match="position 18 are NaN"):
            list(generation)
        speculate(cached.engine, None)
        cached.ask(text(1, 9), 5)


@pytest.mark.parametrize("accuracy", ACCURACIES.values())
@pytest.mark.parametrize("kind", ["repetition", "min_tokens"])
def test_edits_that_change_only_now_and_then_are_exact_under_drafts(kind, accuracy):
    prompt = text(kind, 60)
    whole = prompt + alone(prompt, 0, 200, processor=processor_for(kind))
    with Cached() as cached:
        speculate(cached.engine, knowing([whole], accuracy, VOCAB))
        finished(submit(cached, kind, prompt, 200))
        assert (cached.stats().accepted_tokens > 0) == (accuracy > 0)
    behind_drafts = any(span.rewinds for span in chain(*cached.stage.decode_steps))
    assert behind_drafts == (kind == "min_tokens")
