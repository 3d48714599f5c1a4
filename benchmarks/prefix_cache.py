"""The engine's own time in a cache hit, over a stage that computes nothing.

The KV cache has the sizes of DeepSeek V4 Flash. Copies to a device are not included.

    python benchmarks/prefix_cache.py FOLDER [--tokens N] [--segments N]
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import numpy as np

from finback.core.batch import PAGE_TOKENS, SpanResult, pages_for
from finback.core.placement import Capacity
from finback.core.sampling import Sampling, Token
from finback.core.saved_kv import SavedKV
from finback.core.units import GIB
from finback.engine.cache.settings import CacheSettings, DiskSettings
from finback.engine.engine import Engine
from finback.engine.speculation.settings import Speculation
from finback.stage.interface import StepFuture

VOCAB = 129_280
PAGE_BYTES = [0, 0, *[32 * (583 + 68), 583] * 20, 32 * (583 + 68)]  # by layer
SNAPSHOT_BYTES = 138 * 1024  # about, for each layer


class IdleStage:
    failure = None

    def __init__(self, scale: float) -> None:
        self.page_bytes = {layer: int(size * scale) for layer, size in enumerate(PAGE_BYTES)}
        self.snapshot_bytes = dict.fromkeys(self.page_bytes, int(SNAPSHOT_BYTES * scale))

    def step(self, batch, hidden=None, *, background=False):
        results = [SpanResult(tokens=(Token(2),) if span.sampling else ()) for span in batch]

        def saves():
            return [
                tuple(self._saved((end - start) // PAGE_TOKENS) for start, end in span.saves)
                for span in batch
            ]

        return StepFuture(wait=lambda: results, saves=[saves])

    def close(self) -> None:
        pass

    def _saved(self, pages: int) -> SavedKV:
        return SavedKV(
            {layer: np.ones((pages, size), np.uint8) for layer, size in self.page_bytes.items()},
            {layer: np.ones(size, np.uint8) for layer, size in self.snapshot_bytes.items()},
        )


def start(folder: Path | None, ctx: int, scale: float = 1.0) -> closing[Engine]:
    stage = IdleStage(scale)
    disk = folder and DiskSettings(
        folder=folder,
        budget_bytes=64 * GIB,
        layer_keys=tuple(f"{layer:032x}" for layer in stage.page_bytes),
        page_bytes=stage.page_bytes,
        snapshot_bytes=stage.snapshot_bytes,
    )
    capacity = Capacity(ctx=ctx, chunk=2048, slots=1, pages=pages_for(ctx))
    cache = CacheSettings(host_bytes=16 * GIB, disk=disk)
    return closing(Engine(stage, capacity, vocab=VOCAB, eos=1, cache=cache))


def ask(engine: Engine, prompt: list[int]) -> int:
    generation = engine.submit(prompt, Sampling(), max_tokens=1)
    list(generation)
    return generation.cached_tokens


@contextmanager
def timed(what: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{what}: {time.perf_counter() - wall:.3f} s, {time.process_time() - cpu:.3f} s of CPU")


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hits(folder: Path, tokens: int) -> None:
    prompt = random.Random(0).choices(range(VOCAB), k=tokens)
    with start(folder, tokens + 1) as engine:
        ask(engine, prompt)
    drop_from_page_cache(folder)
    with start(folder, tokens + 1) as engine:
        for tier in ("disk", "memory"):
            with timed(f"{tokens} tokens from {tier}"):
                assert ask(engine, prompt) >= tokens - PAGE_TOKENS


def turns(depth: int = 32_768, new: int = 256, count: int = 15) -> None:
    """Print the host's part of a short turn's TTFT, from `submit` to the token's delivery."""
    rng, seconds = random.Random(0), []
    history = rng.choices(range(VOCAB), k=depth)
    with start(None, 2 * depth, scale=0.001) as engine:
        engine.speculation = Speculation()
        ask(engine, history)
        for _ in range(count):
            history += rng.choices(range(VOCAB), k=new)
            began = time.perf_counter()
            generation = engine.submit(history, Sampling(), max_tokens=1)
            list(generation)
            seconds.append(generation.sampled_at[0] - began)
    print(f"First token, {new} new on {depth} cached: {1000 * median(seconds):.2f} ms")


def start_up(folder: Path, segments: int) -> None:
    with start(folder, 256, scale=0.001) as engine:
        for number in range(segments):
            ask(engine, [number] * (PAGE_TOKENS + 1))
    with timed(f"Opening {segments} segments"), start(folder, 256):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the disk to measure")
    parser.add_argument("--tokens", type=int, default=131_072)
    parser.add_argument("--segments", "--entries", type=int, default=2000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        hits(Path(scratch, "long"), args.tokens)
        turns()
        start_up(Path(scratch, "many"), args.segments)


if __name__ == "__main__":
    main()
