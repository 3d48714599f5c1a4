"""Run one model in several placements on an NVIDIA GPU, and compare answers, speed and memory.

    python benchmarks/placements.py MODEL whole split remote 24 24,57 11

`split` is two stages on the card, and `remote` a coordinator and a worker on it. A number is a
desktop's `--gpu-vram`, and after a comma its `--host-ram`. Desktops share one expert profile, which
starts empty, as a user's would from one start to the next.

Each placement prints a line of JSON. Its speeds are measured as `finback bench --depth 8192 --turn
256` does. Its `answers` are digests of greedy tokens and their log-probabilities, and a run fails
if two differ. Memory is the most that `nvidia-smi` showed, so the card must run nothing else.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import short_file
from process_memory import kibibytes

import finback
from finback.api.private import take_stage
from finback.core.batch import Span, pages_for
from finback.core.sampling import Sampling
from finback.engine.benchmark import rates, turns
from finback.hardware import disk
from finback.planner.options import Options
from finback.planner.preflight import advise
from finback.weights.checkpoint import Checkpoint, open_checkpoint

DEPTH, TURN_TOKENS = 8192, 256
COMPARED_PROMPTS = (DEPTH, 700, 100, 2048, TURN_TOKENS, 5)  # their lengths
COMPARED_TOKENS = 24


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


def options_for(name: str, layers: int, folder: Path) -> dict[str, Any]:
    half = -(-layers // 2)
    if name == "whole":
        return {}
    if name == "split":
        return {"devices": ["cuda:0", "cuda:0"], "split": [half, layers - half]}
    if name == "remote":  # the `finback` command need not be installed
        program = folder / "finback"
        program.write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -m finback "$@" --no-kernel-check\n'
        )
        program.chmod(0o755)
        return {"layers": f"0:{half - 1}", "spawn_worker": program}
    return dict(zip(("gpu_vram", "host_ram"), name.split(","), strict=False))


def answer(model: finback.Model, length: int) -> str:
    prompt = random.Random(length).choices(range(len(model.vocabulary.tokens)), k=length)
    tokens = model.submit(
        prompt, max_tokens=COMPARED_TOKENS, temperature=0, logprobs=0, ignore_eos=True
    )
    found = [(token.id, token.logprob) for token in tokens]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:8]


def run_largest_step(model: finback.Model) -> None:
    """A whole chunk at the end of a full context, which reads all of the KV cache's pool."""
    capacity = model.placement.capacity
    tokens = random.Random(0).choices(range(len(model.vocabulary.tokens)), k=capacity.chunk)
    start, pages = capacity.ctx - capacity.chunk, tuple(range(pages_for(capacity.ctx)))
    span = Span(slot=0, start=start, tokens=tokens, pages=pages, sampling=Sampling(seed=0))
    take_stage(model).step([span], background=True).result()


def speeds(model: finback.Model, checkpoint: Checkpoint) -> dict[str, Any]:
    """The shares and the reads are those of the decode steps, with the few that warm up."""
    vocab, before = len(model.vocabulary.tokens), model.expert_report()
    run = rates.measure(model.submit, model.placement.capacity, vocab, DEPTH, 1)
    after = model.expert_report()
    hits, misses, on_cpu, from_disk = (
        getattr(after, name) - getattr(before, name)
        for name in ("hits", "misses", "on_cpu", "from_disk")
    )
    found = {"decode": run.decode_tok_s, "prefill": run.prefill_tok_s}
    if misses:
        steps = (hits + misses) / (checkpoint.config.layers * checkpoint.config.experts_used)
        found |= {"hit_rate": hits / (hits + misses), "misses_on_cpu": on_cpu / misses}
        found["disk_reads_a_token"] = from_disk / steps
    return found


def run(args: argparse.Namespace, name: str, folder: Path) -> dict[str, Any]:
    if args.short_file:
        short_file.allow_overlaps()
    checkpoint = open_checkpoint(args.model)
    options = options_for(name, checkpoint.config.layers, folder)
    found: dict[str, Any] = {"placement": name}
    if name != "remote" and (estimate := advise(checkpoint, Options(**options)).estimate):
        found |= {
            "decode_estimate": estimate.decode.rate,
            "prefill_estimate": estimate.prefill.rate,
        }
    options |= {"speculation": False, "kernel_check": False, "expert_profile": folder / "experts"}
    with watching_memory() as readings, finback.load(args.model, **options) as model:
        stage, capacity = model.placement.stages[0], model.placement.capacity
        found |= {"hot": stage.hot_experts, "on_disk": stage.disk_experts}
        found |= {"ctx": capacity.ctx, "chunk": capacity.chunk, **speeds(model, checkpoint)}
        if not args.brief:
            history = turns.History(model.submit, len(model.vocabulary.tokens), DEPTH)
            found["turn_s"] = history.measure(TURN_TOKENS).ttft_s
        # Bits are promised only for a prompt that is cut into the same chunks.
        found["answers"] = {
            f"{length} by {min(length, capacity.chunk)}": answer(model, length)
            for length in COMPARED_PROMPTS[-3 if args.brief else 0 :]
        }
        if "gpu_vram" in options:
            run_largest_step(model)
        found["resident_gib"] = kibibytes(os.getpid())["VmHWM"] / 2**20
    if found.get("disk_reads_a_token"):
        rate, size = disk.read_bandwidth(args.model), checkpoint.expert_bytes(0)
        found |= {"disk_gb_s": rate / 1e9, "disk_bound": rate / size / found["disk_reads_a_token"]}
    return found | {"gpu_gib": max(readings) / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("placements", nargs="+", help="whole, split, remote, GIB or GIB,GIB")
    parser.add_argument("--short-file", action="store_true", help="MODEL is short_file.py's")
    parser.add_argument("--brief", action="store_true", help="no turns, and fewer answers")
    args = parser.parse_args()
    first: dict[str, str] = {}
    differing = []
    # Each has a new process, so that nothing that another has left counts in its memory.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as processes,
    ):
        for name in args.placements:
            found = processes.submit(run, args, name, Path(folder)).result()
            rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in found.items()}
            print(json.dumps(rounded), flush=True)
            if any(first.setdefault(key, own) != own for key, own in found["answers"].items()):
                differing.append(name)
    if differing:
        sys.exit(f"The answers of {', '.join(differing)} differ from those before.")


if __name__ == "__main__":
    main()
