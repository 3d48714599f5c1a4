"""What speculation costs one sequence, and the acceptance at which it starts to pay.

    python benchmarks/speculation.py MODEL [--draft FILE] [--depth 8192] [--only costs|busy]
    python benchmarks/speculation.py demo

The prompt is random, and is read once. Each result is a line of JSON, printed at once. A loaded
drafter observes every step, so its whole cost shows only beside a run without `--draft`. The demo
model also does a copying drill, which is the only measurement here of a real gain. The lines
of kind `busy` give the GPU's share of the wall time of steps that all verify drafts.
"""

import argparse
import json
import random
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from statistics import median
from typing import Any

from gpu_time import Interval, tracing

import finback
from finback.core.batch import MAX_DRAFTS
from finback.core.sampling import Sampling
from finback.engine.cache.settings import CacheSettings
from finback.engine.engine import Engine
from finback.engine.speculation.ngram import NgramDrafter
from finback.engine.speculation.settings import Speculation
from finback.model.drafters.footprint import proposed_drafts
from finback.planner.options import Options
from finback.planner.preflight import place
from finback.stage.assemble import open_stages
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter

TOKENS = 128  # of an answer whose rate is measured
STEPS = 32  # of which the median is a step's cost
REPEATS = 3
BUSY_DRAFTS = (1, 3, 5)  # from n-gram lookup
SETTLING_STEPS = 3
SENTENCES = (
    "We like the old house.",
    "The small dog sees the red ball in the garden.",
    "My friend has a new book and a green hat.",
)


class Wrong:
    """A drafter that pays for an n-gram lookup, then drafts at random to vary the experts."""

    def __init__(self, tokens: list[int]) -> None:
        self._ngram = NgramDrafter(tokens)
        self._ids = range(max(tokens))
        self._rng = random.Random(0)

    def draft(self, count: int) -> Sequence[int]:
        self._ngram.draft(count)
        return self._rng.choices(self._ids, k=count)


class Silent(Wrong):
    """A drafter that pays for an n-gram lookup, and leaves all drafts to the model drafter."""

    def draft(self, count: int) -> Sequence[int]:
        self._ngram.draft(count)
        return ()


class Bench:
    def __init__(self, engine: Engine, depth: int) -> None:
        self.engine = engine
        self._prompt = random.Random(0).choices(range(engine.vocab), k=depth)

    def times(self, speculation: Speculation | None, count: int) -> list[float]:
        self.engine.speculation = speculation
        greedy = Sampling(temperature=0)
        generation = self.engine.submit(self._prompt, greedy, max_tokens=count, ignore_eos=True)
        list(generation)
        return generation.sampled_at

    def rate(self, speculation: Speculation | None) -> float:
        times = self.times(speculation, TOKENS + 1)
        return TOKENS / (times[-1] - times[0])

    def step_ms(self, drafts: int, proposed: int = 0) -> float:
        """The median time from one step's result to the next."""
        forced = Speculation(host_drafter=Wrong, forced=drafts, proposed=proposed)
        times = self.times(forced, STEPS + 2 + drafts)[: STEPS + 1]
        return 1000 * median(b - a for a, b in pairwise(sorted(set(times))))

    def verifying(self, speculation: Speculation) -> tuple[Interval, int]:
        """Run steps with forced drafts. Returns a window among them, and its number of steps."""
        # Near its end an answer has no room for drafts, and at its start there are none yet.
        count = STEPS + SETTLING_STEPS * (1 + MAX_DRAFTS)
        times = sorted(set(self.times(speculation, count + MAX_DRAFTS)[:count]))[SETTLING_STEPS:]
        return (times[0], times[-1]), len(times) - 1


def report(**values: Any) -> None:
    rounded = {key: round(v, 3) if isinstance(v, float) else v for key, v in values.items()}
    print(json.dumps(rounded), flush=True)


def break_even(drafts: int, plain_steps: float) -> float | None:
    """The lowest acceptance rate at which `drafts` pay for a step that costs `plain_steps`."""
    probs = (percent / 100 for percent in range(101))
    return next((p for p in probs if sum(p**n for n in range(drafts + 1)) >= plain_steps), None)


def measure_costs(bench: Bench, proposed: int) -> None:
    bench.times(None, 4)
    plain, wrong, before = [], [], bench.engine.stats()
    for _ in range(REPEATS):
        plain.append(bench.rate(None))
        wrong.append(bench.rate(Speculation(host_drafter=Wrong, proposed=proposed)))
    after, plain_ms = bench.engine.stats(), 1000 / median(plain)
    report(kind="plain", tok_s=median(plain), step_ms=plain_ms, drafter_observes=bool(proposed))
    report(
        kind="never_accepted",
        tok_s=median(wrong),
        of_plain=median(wrong) / median(plain),
        drafted=after.drafted_tokens - before.drafted_tokens,
        accepted=after.accepted_tokens - before.accepted_tokens,
    )
    drafting_ms = bench.step_ms(0, proposed) - bench.step_ms(0) if proposed else 0.0
    if proposed:
        report(kind="drafting", drafts=proposed, ms=drafting_ms)
    for drafts in range(MAX_DRAFTS + 1):
        ms = bench.step_ms(drafts)
        rates = {"lookup_break_even": break_even(drafts, ms / plain_ms)} if drafts else {}
        if 0 < drafts <= proposed:
            rates["drafter_break_even"] = break_even(drafts, (ms + drafting_ms) / plain_ms)
        report(kind="verify", tokens=1 + drafts, step_ms=ms, **rates)


def measure_busy(bench: Bench, proposed: int) -> None:
    cases = [("ngram", Speculation(host_drafter=Wrong, forced=drafts)) for drafts in BUSY_DRAFTS]
    if proposed:
        forced = Speculation(host_drafter=Silent, forced=proposed, proposed=proposed)
        cases.append(("model", forced))
    bench.times(None, 4)
    untraced = []
    for _, speculation in cases:
        before = bench.engine.stats()
        (began, ended), steps = bench.verifying(speculation)
        after = bench.engine.stats()
        sampled = after.sampled_tokens - before.sampled_tokens
        all_steps = sampled - (after.accepted_tokens - before.accepted_tokens)
        drafts = (after.drafted_tokens - before.drafted_tokens) / all_steps
        untraced.append(((ended - began) / steps, drafts))
    with tracing() as trace:
        traced = [bench.verifying(speculation) for _, speculation in cases]
    for (name, speculation), (step_s, drafts), (window, steps) in zip(
        cases, untraced, traced, strict=True
    ):
        report(
            kind="busy",
            drafter=name,
            forced=speculation.forced,
            mean_drafts=drafts,
            step_ms=1000 * step_s,
            steps=steps,
            **trace.shares([window], steps * step_s),
        )


def measure_copying(devices: str | None) -> None:
    answers, rates = {}, {}
    for speculation in (False, True):
        with finback.load("demo", devices=devices, ctx=512, speculation=speculation) as model:
            rounds = []
            for _ in range(1 + 2 * REPEATS):
                tokens, seconds, answers[speculation] = 0, 0.0, []
                for sentence in SENTENCES:
                    asked = [{"role": "user", "content": f"Repeat this sentence: {sentence}"}]
                    stream = model.chat(asked, thinking=False, temperature=0, max_tokens=64)
                    answers[speculation].append(finback.Reply.join(stream).content)
                    times = stream.generation.sampled_at
                    tokens, seconds = tokens + len(times) - 1, seconds + times[-1] - times[0]
                rounds.append(tokens / seconds)
            rates[speculation], stats = median(rounds[1:]), model.stats()
    report(
        kind="copying",
        plain_tok_s=rates[False],
        lookup_tok_s=rates[True],
        gain=rates[True] / rates[False],
        drafted=stats.drafted_tokens,
        accepted=stats.accepted_tokens,
        same_answers=answers[True] == answers[False],
        copied=sum(map(str.__eq__, SENTENCES, answers[True])),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--devices")
    parser.add_argument("--gpu-vram")
    parser.add_argument("--only", choices=("costs", "busy"))
    args = parser.parse_args()

    checkpoint = with_drafter(open_checkpoint(args.model), args.draft)
    config, drafter = checkpoint.config, checkpoint.drafter
    ctx = min(args.depth + 2 * TOKENS, config.max_context)
    options = Options(devices=args.devices, gpu_vram=args.gpu_vram, ctx=ctx)
    placement = place(checkpoint, options).placement
    engine = Engine(
        open_stages(checkpoint, placement),
        placement.capacity,
        vocab=config.vocab,
        eos=checkpoint.vocabulary.eos,
        cache=CacheSettings(host_bytes=placement.cache_bytes or 0),
    )
    with closing(engine):
        first, depth = placement.stages[0], ctx - 2 * TOKENS
        report(
            kind="setup",
            model=checkpoint.name,
            device=first.device_name or first.device,
            mode=placement.mode,
            drafter=drafter and drafter.design.kind,
            depth=depth,
        )
        bench, proposed = Bench(engine, depth), proposed_drafts(drafter.design) if drafter else 0
        if args.only != "busy":
            measure_costs(bench, proposed)
        if args.only != "costs":
            measure_busy(bench, proposed)
    if args.model == "demo" and not args.only:
        measure_copying(args.devices)


if __name__ == "__main__":
    main()
