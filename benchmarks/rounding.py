"""How far a model's log-probabilities move when the same prompt is cut into other steps.

    python benchmarks/rounding.py MODEL

No cache, drafter or other request takes part, so only the kernels' rounding differs. Each figure is
the median, over some tokens fed after the prompt, of the soak's error: the RMS difference of the 20
best log-probabilities, as a share of the logits' spread.
"""

import argparse
import json
import random
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import short_file
from soak_probes import distance
from torch import Tensor

import finback
from finback.api.private import take_stage
from finback.core.batch import Span, pages_for

FED, BESIDE, SHORT, LONG = 12, 900, 114, 1400  # tokens
SEEDS = 3


def span(tokens: Sequence[int], start: int, slot: int = 0, **wanted: Any) -> Span:
    pages = tuple(2 * page + slot for page in range(pages_for(start + len(tokens))))
    return Span(slot=slot, start=start, tokens=tokens, pages=pages, **wanted)


def error(first: list[Tensor], second: list[Tensor]) -> float:
    def best(logits: Tensor) -> dict[int, float]:
        values, ids = logits.log_softmax(0).topk(20)
        return dict(zip(ids.tolist(), values.tolist(), strict=True))

    pairs = zip(first, second, strict=True)
    return round(median(distance(best(a), best(b)) / a.std().item() for a, b in pairs), 3)


def measure(model: finback.Model, seed: int) -> dict[str, float]:
    stage, rng, ids = take_stage(model), random.Random(seed), range(len(model.vocabulary.tokens))
    fed, other, short, long = (rng.choices(ids, k=count) for count in (FED, BESIDE, SHORT, LONG))

    def after(prompt: list[int], *cuts: int, beside: bool = False) -> list[Tensor]:
        for start, stop in pairwise([0, *cuts, len(prompt)]):
            stage.step([span(prompt[start:stop], start), *[span(other, 0, 1)] * beside]).result()
        steps = (span([token], at, wants_logits=True) for at, token in enumerate(fed, len(prompt)))
        return [stage.step([each]).result()[0].logits[0] for each in steps]

    short_alone, long_alone = after(short), after(long)
    return {
        "short again": error(short_alone, after(short)),
        "short in two steps": error(short_alone, after(short, SHORT // 2)),
        "short beside another": error(short_alone, after(short, beside=True)),
        "long in two steps": error(long_alone, after(long, LONG // 2)),
        "long beside another": error(long_alone, after(long, beside=True)),
        "another prompt": error(short_alone, long_alone),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--short-file", action="store_true", help="MODEL is short_file.py's")
    args = parser.parse_args()
    if args.short_file:
        short_file.allow_overlaps()
    sizes = {"ctx": 4096, "chunk": 4096, "max_streams": 2, "pool_tokens": 8192}
    plain = {"speculation": False, "prefix_cache": False, "kernel_check": False}
    with finback.load(args.model, **sizes, **plain) as model:
        for seed in range(SEEDS):
            print(json.dumps(measure(model, seed)), flush=True)


if __name__ == "__main__":
    main()
