"""What a coding agent meets: edited logits, another's long prompt, and short turns.

    python benchmarks/agents.py MODEL [sampling] [long-prompt] [turns]
    python benchmarks/agents.py demo --depth 512 --turn 65 --tokens 8

The model is loaded once. Each result is a line of JSON, printed at once. All prompts are random.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice, pairwise
from statistics import median
from typing import Any

from gpu_time import tracing

import finback
from finback.engine.benchmark.turns import CHAT_TOP_P, History
from finback.engine.generation import Generation

STREAM_DEPTH = 2048  # of the sequences whose decoding is timed
SETTLING_TOKENS = 4  # that a sequence samples before it is timed
REPEATS = 3


class Mask:
    """A constraint that allows a random half of the vocabulary, and another after each token.

    The masks are made beforehand, so the engine's cost is measured and no grammar's.
    """

    def __init__(self, vocab: int) -> None:
        rng = random.Random(0)
        self._masks = cycle([rng.randbytes(math.ceil(vocab / 8)) for _ in range(7)])
        self._mask = next(self._masks)

    def allowed(self) -> bytes:
        return self._mask

    def advance(self, token: int) -> None:
        self._mask = next(self._masks)


class Bench:
    """The measurements, on one loaded model."""

    def __init__(self, model: finback.Model, depth: int, turns: list[int], tokens: int) -> None:
        self._model = model
        self._vocab = len(model.vocabulary.tokens)
        self._depth, self._turns, self._tokens = depth, turns, tokens
        self._rng = random.Random(0)
        # With one token beyond a whole page, starting from the prefix cache takes a decode step.
        self._own, self._other = (self._prompt(min(depth, STREAM_DEPTH) + 1) for _ in range(2))

    def sampling(self) -> None:
        """Decoding with each option against plain decoding, alone and beside a plain sequence."""
        options: dict[str, dict[str, Any]] = {
            "plain": {},
            "top_p": {"top_p": CHAT_TOP_P},
            "mask": {"constraint": Mask(self._vocab)},
            "penalty": {"frequency_penalty": 0.5},
        }
        for beside in (False, True):
            rates: dict[str, list[float]] = {name: [] for name in options}
            for _ in range(REPEATS):  # in turn, so that a drift affects all alike
                with self._decoding() if beside else nullcontext():
                    for name, each in options.items():
                        rates[name].append(self._decode_rate(**each))
            plain = median(rates.pop("plain"))
            of_plain = {name: median(each) / plain for name, each in rates.items()}
            report(kind="sampling", beside_another=beside, plain_tok_s=plain, **of_plain)

    def long_prompt(self) -> None:
        """One sequence's decoding while another's prompt is read, and that prefill's speed."""
        self._read(min(self._depth, self._model.placement.capacity.chunk))
        began, ended = self._read(self._depth)
        alone_s = ended - began
        with self._decoding() as stream:
            began, ended = self._read(self._depth)
            while stream.sampled_at[-1] <= ended:  # the last gap may end after the prompt does
                if next(stream, None) is None:
                    raise SystemExit("The stream filled its context before the prompt was read.")
        times = list(stream.sampled_at)
        gaps = [b - a for a, b in pairwise(times) if b > began and a < ended]
        report(
            kind="long-prompt",
            tokens=self._depth,
            stream_tok_s=sum(began < at <= ended for at in times) / (ended - began),
            max_gap_ms=1000 * max(gaps),
            prefill_tok_s=self._depth / (ended - began),
            prefill_alone_tok_s=self._depth / alone_s,
            of_alone=alone_s / (ended - began),
        )

    def turns(self) -> None:
        """The TTFT of each length of turn, and then the GPU's busy share of it."""
        history = History(self._model.submit, self._vocab, self._depth)
        turns = [history.measure(tokens) for tokens in self._turns]
        for turn in turns:
            report(kind="turn", depth=turn.depth, tokens=turn.tokens, ttft_ms=1000 * turn.ttft_s)
        with tracing() as trace:
            timespans = [[history.run_turn(turn.tokens) for _ in range(REPEATS)] for turn in turns]
        if total := trace.busy_seconds((-math.inf, math.inf)):
            # Far below 1, this would mean that the trace's clock and the host's disagree.
            inside = sum(
                trace.busy_seconds(timespan) for traced in timespans for timespan in traced
            )
            report(kind="trace", events=len(trace.intervals), within_turns=inside / total)
        for turn, traced in zip(turns, timespans, strict=True):
            shares = trace.shares(traced, turn.ttft_s)
            report(kind="turn-busy", tokens=turn.tokens, ttft_ms=1000 * turn.ttft_s, **shares)

    def _prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(self._vocab), k=length)

    def _read(self, length: int) -> tuple[float, float]:
        """Submit a fresh prompt. Returns when that began, and when its first token came."""
        prompt = self._prompt(length)
        began = time.perf_counter()
        generation = self._model.submit(prompt, max_tokens=1, seed=0, ignore_eos=True)
        list(generation)
        return began, generation.sampled_at[0]

    @contextmanager
    def _decoding(self) -> Iterator[Generation]:
        """Keep a plain sequence decoding throughout the block."""
        with self._model.submit(self._other, seed=1, ignore_eos=True) as generation:
            list(islice(generation, SETTLING_TOKENS))
            yield generation
        list(generation)

    def _decode_rate(self, **options: Any) -> float:
        count = SETTLING_TOKENS + self._tokens
        generation = self._model.submit(
            self._own, max_tokens=count, seed=0, ignore_eos=True, **options
        )
        list(generation)
        times = generation.sampled_at
        return self._tokens / (times[-1] - times[SETTLING_TOKENS - 1])


# They run in this order, whichever are named, because `turns` traces the GPU.
MEASUREMENTS = {"sampling": Bench.sampling, "long-prompt": Bench.long_prompt, "turns": Bench.turns}


def report(**values: Any) -> None:
    rounded = {key: round(v, 3) if isinstance(v, float) else v for key, v in values.items()}
    print(json.dumps(rounded), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(MEASUREMENTS)}")
    parser.add_argument("--depth", type=int, default=32768, help="of the history and long prompt")
    parser.add_argument("--turn", default="65,128,200,256,512,700,1024", metavar="N,N")
    parser.add_argument("--tokens", type=int, default=96, help="that a decode rate is timed over")
    parser.add_argument("--devices")
    parser.add_argument("--gpu-vram")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MEASUREMENTS]:
        parser.error(f"no measurement is called {unknown[0]!r}")
    turns = [int(part) for part in args.turn.split(",")]

    options = {"devices": args.devices, "gpu_vram": args.gpu_vram}
    with finback.load(args.model, speculation=False, kernel_check=False, **options) as model:
        first = model.placement.stages[0]
        report(
            kind="setup",
            model=model.name,
            device=first.device_name or first.device,
            mode=model.placement.mode,
            chunk=model.placement.capacity.chunk,
            prompt_graphs=first.prompt_graphs,
        )
        bench = Bench(model, args.depth, turns, args.tokens)
        for name, measure in MEASUREMENTS.items():
            if name in args.names or not args.names:
                measure(bench)


if __name__ == "__main__":
    main()
