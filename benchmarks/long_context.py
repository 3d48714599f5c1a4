"""Grow one conversation through several depths, and measure speed at each and the cache at one.

    python benchmarks/long_context.py MODEL > depth.jsonl
    python benchmarks/long_context.py SLICE --depths 2048,131072,1048576

No token is read twice, so a run costs one prefill of the greatest depth. Each result is a line of
JSON, printed at once. At the model's longest context the prompt is shorter, so that the last token
sampled takes the last position. `plot_depth.py` draws the lines.
"""

import argparse
import json
import os
import random
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from internals import free_cached_pages

from finback.core.placement import Placement
from finback.core.sampling import Sampling
from finback.core.units import GIB
from finback.engine.cache.settings import CacheSettings, DiskSettings
from finback.engine.engine import Engine
from finback.engine.generation import Generation
from finback.planner.options import Options
from finback.planner.preflight import place
from finback.stage.assemble import open_stages
from finback.stage.interface import Stage
from finback.stage.kv_transfer.layout import SavedLayout
from finback.weights.checkpoint import Checkpoint, open_checkpoint
from finback.weights.identity import kv_cache_keys, part_identities

COMPARED_TOKENS = 8  # that each tier must answer alike


class Borrowed:
    """A stage that outlives its engine, so that a restart does not cost another load."""

    failure = None

    def __init__(self, stage: Stage) -> None:
        self.step, self.peak_bytes = stage.step, stage.peak_bytes
        self.expert_report = stage.expert_report

    def close(self) -> None:
        pass


class Bench:
    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, stage: Stage, folder: Path
    ) -> None:
        keys = kv_cache_keys(part_identities(checkpoint), checkpoint.config.layers, roundings=True)
        form = SavedLayout(checkpoint.config, range(checkpoint.config.layers), roundings=True)
        disk = DiskSettings(
            folder=folder,
            budget_bytes=32 * GIB,
            layer_keys=keys,
            page_bytes=form.pages.widths,
            snapshot_bytes=form.snapshot.widths,
        )
        cache = CacheSettings(host_bytes=placement.cache_bytes or 0, disk=disk)
        sizes = {"vocab": checkpoint.config.vocab, "eos": checkpoint.vocabulary.eos}
        self._start = lambda: Engine(Borrowed(stage), placement.capacity, cache=cache, **sizes)
        self._folder = folder
        self._engine = self._start()

    def answer(self, prompt: list[int], count: int) -> tuple[Generation, list[int]]:
        generation = self._engine.submit(
            prompt, Sampling(seed=1), max_tokens=count, ignore_eos=True
        )
        return generation, [token.id for token in generation]

    def empty_pool(self) -> None:
        free_cached_pages(self._engine)
        assert self._engine.stats().cached_pages == 0

    def restart(self) -> None:
        """Leaves the state nowhere but on disk, unless the folder itself lies in RAM."""
        self._engine.close()
        for path in filter(Path.is_file, self._folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._engine = self._start()

    def close(self) -> None:
        self._engine.close()


def report(**values: Any) -> None:
    print(json.dumps(values), flush=True)


def first_token_seconds(generation: Generation) -> float:
    return generation.sampled_at[0] - generation.submitted_at


def measure_tiers(bench: Bench, prompt: list[int]) -> None:
    answers = []
    tiers = {"device": lambda: None, "host": bench.empty_pool, "disk": bench.restart}
    for tier, prepare in tiers.items():
        prepare()
        generation, tokens = bench.answer(prompt, COMPARED_TOKENS)
        answers.append(tokens)
        report(
            kind="cached",
            tier=tier,
            prompt_tokens=len(prompt),
            cached_tokens=generation.cached_tokens,
            first_token_s=round(first_token_seconds(generation), 4),
            same_tokens=tokens == answers[0],
        )


def converse(bench: Bench, checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    rng, vocab = random.Random(0), range(checkpoint.config.vocab)
    warm_up = rng.choices(vocab, k=min(args.depths[0], 300))
    bench.answer(warm_up, 2)
    bench.empty_pool()
    bench.answer(warm_up, 2)

    history: list[int] = []
    for depth in args.depths:
        length = min(depth, checkpoint.config.max_context - args.decode - 1)
        prompt = history[:length] + rng.choices(vocab, k=max(length - len(history), 0))
        generation, tokens = bench.answer(prompt, args.decode + 1)
        read, times = length - generation.cached_tokens, generation.sampled_at
        history = prompt + tokens
        report(
            kind="speed",
            depth=depth,
            prefilled_tokens=read,
            prefill_tok_s=round(read / first_token_seconds(generation), 1),
            decode_tok_s=round(args.decode / (times[-1] - times[0]), 2),
            last_position=len(history) - 1,
        )
        if depth == args.cached_at:
            measure_tiers(bench, prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument(
        "--depths",
        type=lambda text: sorted(map(int, text.split(","))),
        default=[2048, 8192, 32768, 131072, 262144],
    )
    parser.add_argument("--cached-at", type=int, default=131072, help="one of the depths")
    parser.add_argument("--decode", type=int, default=128, help="tokens timed at each depth")
    parser.add_argument("--devices")
    parser.add_argument("--folder", help="where the cache's temporary folder is made")
    args = parser.parse_args()

    checkpoint = open_checkpoint(args.model)
    ctx = min(args.depths[-1] + args.decode + 1, checkpoint.config.max_context)
    placement = place(checkpoint, Options(devices=args.devices, ctx=ctx)).placement
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        closing(open_stages(checkpoint, placement)) as stage,
        closing(Bench(checkpoint, placement, stage, Path(folder))) as bench,
    ):
        first = placement.stages[0]
        report(kind="setup", model=checkpoint.name, device=first.device_name or first.device)
        converse(bench, checkpoint, args)
        if first.device == "cpu":  # whose peak also counts libraries and mapped files
            return
        planned = max(
            sum(each.bytes for each in placement.stages if each.device == part.device)
            for part in placement.stages
        )
        report(kind="memory", peak_bytes=stage.peak_bytes(), planned_bytes=planned)


if __name__ == "__main__":
    main()
