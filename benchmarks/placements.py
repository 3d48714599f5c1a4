"""Run one model in several placements on an NVIDIA GPU, and compare answers, speed and memory.

    python benchmarks/placements.py MODEL whole split remote 78GiB

Speed is measured as `finback bench --depth 8192` measures it. Memory is the most that
`nvidia-smi` showed for the card, which must run nothing else.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import finback
from finback.engine.benchmark.rates import measure

PLACEMENTS: dict[str, dict[str, Any]] = {
    "whole": {},
    "split": {"devices": ["cuda:0", "cuda:0"], "split": [22, 21]},
    "remote": {"layers": "0:21"},
    "78GiB": {"gpu_vram": 78},
}
DEPTH = 8192


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """The list holds every reading, in MiB, once the block has ended."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    readings: list[int] = []
    with subprocess.Popen([*command, "--loop-ms=100"], stdout=subprocess.PIPE) as watcher:
        try:
            yield readings
        finally:
            watcher.terminate()
            readings += map(int, watcher.communicate()[0].split())


@contextmanager
def loaded(model: str, placement: dict[str, Any]) -> Iterator[finback.Model]:
    """A coordinator gets a worker for the rest of its layers, in a process on the same card."""
    with tempfile.TemporaryDirectory() as folder:
        if "layers" in placement:  # the `finback` command need not be installed
            program = Path(folder, "finback")
            program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m finback "$@"\n')
            program.chmod(0o755)
            placement = {**placement, "spawn_worker": program}
        with finback.load(model, speculation=False, **placement) as opened:
            yield opened


def greedy(model: finback.Model, length: int, count: int) -> list[tuple[int, float | None]]:
    prompt = random.Random(length).choices(range(len(model.vocabulary.tokens)), k=length)
    tokens = model.submit(prompt, max_tokens=count, temperature=0, logprobs=0, ignore_eos=True)
    return [(token.id, token.logprob) for token in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("placements", nargs="+", choices=PLACEMENTS)
    args = parser.parse_args()
    expected, first_rate = None, 0.0
    for name in args.placements:
        begun = time.perf_counter()
        with watching_memory() as readings, loaded(args.model, PLACEMENTS[name]) as model:
            load_s, capacity = time.perf_counter() - begun, model.placement.capacity
            run = measure(model.submit, capacity, len(model.vocabulary.tokens), DEPTH, 1)
            experts = model.expert_report()
            answers = [greedy(model, DEPTH, 32), greedy(model, 700, 32), greedy(model, 5, 32)]
        expected = expected or answers
        first_rate = first_rate or run.decode_tok_s
        print(
            f"{name}: {model.placement.mode}, loaded in {load_s:.1f} s, "
            f"prefill {run.prefill_tok_s:,.0f} and decode {run.decode_tok_s:.1f} tokens/s "
            f"({run.decode_tok_s / first_rate:.0%} of the first's), "
            f"peak {max(readings) / 1024:.2f} GiB, experts {experts}, tokens and "
            f"log-probabilities {'equal' if answers == expected else 'DIFFER from'} the first's",
            flush=True,
        )


if __name__ == "__main__":
    main()
