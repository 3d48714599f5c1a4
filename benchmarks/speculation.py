"""What speculation costs one sequence, and the acceptance at which it starts to pay.

    python benchmarks/speculation.py MODEL [--draft FILE] [--depth 8192] [--only PART ...]
    python benchmarks/speculation.py demo

The prompt is random, and is read once. Each result is a line of JSON, printed at once. A loaded
drafter observes every step, so its whole cost shows only beside a run without `--draft`. The demo
model also does a copying drill, which is the only measurement here of a real gain.

    costs      plain decoding, drafting, and verifying each number of tokens
    verify     of those, only verifying 6 tokens
    simulated  the speed with the model drafter running in every step, and drafts forced right
    busy       the GPU's share of the wall time of steps that all verify drafts
"""

import argparse
import json
import random
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

from gpu_time import Interval, tracing
from internals import Steered, speculate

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
QUICK_DRAFTS = 5
SIMULATED_TOKENS_A_STEP = (3, 4)
SIMULATED_SETTLING = 24  # tokens, after which the engine trusts `Rigged` over the model drafter
PARTS = ("costs", "verify", "simulated", "busy")
GREEDY = Sampling(temperature=0)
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


class Rigged:
    """A drafter that knows the `text` to come, and spoils it so that each step yields `period`.

    A wrong draft is never the same twice. So the engine, which drafts behind a step that it has
    not read, sees where that step will end.
    """

    def __init__(self, tokens: list[int], text: list[int], period: int, vocab: int) -> None:
        self._tokens, self._text, self._period, self._vocab = tokens, text, period, vocab
        self._calls = 0

    def draft(self, count: int) -> Sequence[int]:
        known = len(self._tokens)
        drafts = self._text[known : known + count]
        self._calls += 1
        error = 1 + self._calls % (self._vocab - 1)
        # The first is always right, since it is by that one that the engine judges a drafter.
        for index in range(1, len(drafts)):
            if (known + index) % self._period == 0:
                drafts[index] = (drafts[index] + error) % self._vocab
        return drafts


class Bench:
    def __init__(self, engine: Engine, depth: int) -> None:
        self.engine = engine
        self._prompt = random.Random(0).choices(range(engine.vocab), k=depth)

    def answer(
        self, speculation: Speculation | None, count: int, sampling: Sampling = GREEDY
    ) -> tuple[list[int], list[float]]:
        """The prompt with its answer, and when each token of the answer came."""
        speculate(self.engine, speculation)
        generation = self.engine.submit(self._prompt, sampling, max_tokens=count, ignore_eos=True)
        return self._prompt + [token.id for token in generation], generation.sampled_at

    def times(self, speculation: Speculation | None, count: int) -> list[float]:
        return self.answer(speculation, count)[1]

    def rate(self, speculation: Speculation | None) -> float:
        times = self.times(speculation, TOKENS + 1)
        return TOKENS / (times[-1] - times[0])

    def step_ms(self, drafts: int, proposed: int = 0) -> float:
        """The median time from one step's result to the next."""
        forced = Steered(host_drafter=Wrong, forced=drafts, proposed=proposed)
        times = self.times(forced, STEPS + 2 + drafts)[: STEPS + 1]
        return 1000 * median(b - a for a, b in pairwise(sorted(set(times))))

    def verifying(self, speculation: Speculation) -> tuple[Interval, int]:
        """Run steps with forced drafts. Returns a timespan among them, and its number of steps."""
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
    plain, wrong, before = [], [], bench.engine.stats()
    for _ in range(REPEATS):
        plain.append(bench.rate(None))
        wrong.append(bench.rate(Steered(host_drafter=Wrong, proposed=proposed)))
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


def measure_simulated(bench: Bench, proposed: int) -> None:
    """Every step runs the model drafter and verifies as many drafts as it makes, but `Rigged`'s."""
    # A greedy answer from random weights may repeat itself, and so touch too few experts.
    sampling, count = Sampling(seed=0), SIMULATED_SETTLING + TOKENS + MAX_DRAFTS
    measured = slice(SIMULATED_SETTLING, SIMULATED_SETTLING + TOKENS)
    text, times = bench.answer(None, count, sampling)
    plain = (TOKENS - 1) / (times[measured][-1] - times[measured][0])
    for period in [each for each in SIMULATED_TOKENS_A_STEP if each <= 1 + proposed]:
        rigged = partial(Rigged, text=text, period=period, vocab=bench.engine.vocab)
        speculation = Steered(host_drafter=rigged, forced=proposed, proposed=proposed)
        found, times = bench.answer(speculation, count, sampling)
        steps = sorted(set(times[measured]))  # a step's tokens all have its time
        tokens, seconds = sum(steps[0] < at <= steps[-1] for at in times), steps[-1] - steps[0]
        report(
            kind="simulated",
            tokens_a_step=tokens / (len(steps) - 1),
            tok_s=tokens / seconds,
            step_ms=1000 * seconds / (len(steps) - 1),
            of_plain=tokens / seconds / plain,
            same_answer=found == text,
        )


def measure_busy(bench: Bench, proposed: int) -> None:
    cases = [("ngram", Steered(host_drafter=Wrong, forced=drafts)) for drafts in BUSY_DRAFTS]
    if proposed:
        forced = Steered(host_drafter=Silent, forced=proposed, proposed=proposed)
        cases.append(("model", forced))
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
    for (name, speculation), (step_s, drafts), (timespan, steps) in zip(
        cases, untraced, traced, strict=True
    ):
        report(
            kind="busy",
            drafter=name,
            forced=speculation.forced,
            mean_drafts=drafts,
            step_ms=1000 * step_s,
            steps=steps,
            **trace.shares([timespan], steps * step_s),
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
    parser.add_argument("--only", nargs="+", choices=PARTS)
    args = parser.parse_args()
    if "simulated" in (args.only or ()) and not args.draft:
        parser.error("--only simulated needs --draft")
    parts = args.only or ("costs", "simulated", "busy")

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
        bench.times(None, 4)  # all later answers resume from the same place in the prefix cache
        if "verify" in parts:
            report(kind="verify", tokens=1 + QUICK_DRAFTS, step_ms=bench.step_ms(QUICK_DRAFTS))
        if "costs" in parts:
            measure_costs(bench, proposed)
        if "simulated" in parts and proposed:
            measure_simulated(bench, proposed)
        if "busy" in parts:
            measure_busy(bench, proposed)
    if args.model == "demo" and not args.only:
        measure_copying(args.devices)


if __name__ == "__main__":
    main()
