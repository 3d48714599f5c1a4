"""Run one model within the budgets of desktops, on a larger NVIDIA GPU, beside the whole model.

    python benchmarks/desktops.py MODEL whole 24 24,57 11

A desktop is its `--gpu-vram`, and after a comma its `--host-ram`. Each prints a line of JSON, with
speeds as `finback bench --depth 8192 --turn 256` measures them and `finback plan` estimates them.
Its `answers` are digests of greedy tokens and their log-probabilities, by the prompt's length.
All share one expert profile, which starts empty, as a user's would from one start to the next.

Where RAM holds both the file and the pinned copies of its experts, or the disk the file, they may
lack the room for 81 GiB. `--short-file` first writes MODEL as `synth flash --routing skewed` does,
but with the experts of layers 0 to 10 standing for all. That takes 27 GiB, and leaves the plan, the
routing's skew and the bytes that each step moves as they are.
"""

import argparse
import hashlib
import itertools
import json
import random
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from internals import stage_of
from placements import DEPTH, greedy, watching_memory

import finback
from finback.core.batch import Span, pages_for
from finback.core.config import Config
from finback.core.sampling import Sampling
from finback.engine.benchmark import rates, turns
from finback.hardware import disk
from finback.planner.options import Options
from finback.planner.preflight import advise
from finback.weights.checkpoint import open_checkpoint
from finback.weights.gguf.header import aligned, alignment_of, encode_header
from finback.weights.gguf.metadata import read_config
from finback.weights.synth import MIXES, Preset
from finback.weights.synth.fill import fill
from finback.weights.synth.presets import describe
from finback.weights.synth.recipes import ROUTINGS, Recipe, recipes

TURN_TOKENS = 256
STORED_LAYERS = 11  # whose experts a short file has
COMPARED_PROMPTS = (DEPTH, 2048, 700, 100, TURN_TOKENS, 5)  # their lengths


def write_short_file(path: Path) -> None:
    preset, mix = Preset(), MIXES["q2"]
    metadata = describe(preset, mix)
    tensors = recipes(read_config(metadata, preset.vocab), mix, ROUTINGS["skewed"])

    def stored_as(name: str) -> str:
        return re.sub(r"\d+(?=\.ffn_.*_exps)", lambda n: str(int(n[0]) % STORED_LAYERS), name)

    stored = [tensor for tensor in tensors if stored_as(tensor.name) == tensor.name]
    sizes = (aligned(tensor.nbytes, alignment_of(metadata)) for tensor in stored)
    *starts, size = itertools.accumulate(sizes, initial=0)
    offsets = {tensor.name: start for tensor, start in zip(stored, starts, strict=True)}
    header = encode_header(metadata, [t.entry(offsets[stored_as(t.name)]) for t in tensors])
    file = np.memmap(path, np.uint8, "w+", shape=len(header) + size)
    file[: len(header)], data = np.frombuffer(header, np.uint8), np.asarray(file[len(header) :])

    def write(tensor: Recipe) -> None:
        fill(data[offsets[tensor.name] :][: tensor.nbytes], tensor, preset.experts, 0)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, stored))
    file.flush()


def run_largest_step(model: finback.Model) -> None:
    """A whole chunk at the end of a full context, which reads all of the KV cache's pool."""
    capacity = model.placement.capacity
    tokens = random.Random(0).choices(range(len(model.vocabulary.tokens)), k=capacity.chunk)
    start, pages = capacity.ctx - capacity.chunk, tuple(range(pages_for(capacity.ctx)))
    span = Span(slot=0, start=start, tokens=tokens, pages=pages, sampling=Sampling(seed=0))
    stage_of(model).step([span], background=True).result()


def digest(answer: list[tuple[int, float | None]]) -> str:
    return hashlib.sha256(repr(answer).encode()).hexdigest()[:8]


def peak_resident_gib() -> float:
    """The process's largest resident size since this was last called."""
    kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kib) / 2**20


def speeds(model: finback.Model, config: Config) -> dict[str, Any]:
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
        steps = (hits + misses) / (config.layers * config.experts_used)
        found |= {"hit_rate": hits / (hits + misses), "misses_on_cpu": on_cpu / misses}
        found["disk_reads_a_token"] = from_disk / steps
    return found


def run_desktop(args: argparse.Namespace, desktop: str, profile: Path) -> dict[str, Any]:
    sizes = [] if desktop == "whole" else desktop.split(",")
    options: dict[str, Any] = dict(zip(("gpu_vram", "host_ram"), sizes, strict=False))
    checkpoint = open_checkpoint(args.model)
    estimate = advise(checkpoint, Options(**options)).estimate
    assert estimate is not None
    peak_resident_gib()
    with (
        watching_memory() as readings,
        finback.load(args.model, speculation=False, expert_profile=profile, **options) as model,
    ):
        (stage,), capacity = model.placement.stages, model.placement.capacity
        found = {"hot": stage.hot_experts, "on_disk": stage.disk_experts}
        found |= {"ctx": capacity.ctx, "chunk": capacity.chunk, **speeds(model, checkpoint.config)}
        if not args.brief:
            history = turns.History(model.submit, len(model.vocabulary.tokens), DEPTH)
            found["turn_s"] = history.measure(TURN_TOKENS).ttft_s
        # Bits are promised only for a prompt that is cut into the same chunks.
        found["answers"] = {
            f"{length} by {min(length, capacity.chunk)}": digest(greedy(model, length, 24))
            for length in COMPARED_PROMPTS[-2 if args.brief else 0 :]
        }
        run_largest_step(model)
        found["resident_gib"] = peak_resident_gib()
    if found.get("disk_reads_a_token"):
        rate, size = disk.read_bandwidth(args.model), checkpoint.expert_bytes(0)
        found |= {"disk_gb_s": rate / 1e9, "disk_bound": rate / size / found["disk_reads_a_token"]}
    estimates = {"decode_estimate": estimate.decode.rate, "prefill_estimate": estimate.prefill.rate}
    return {"desktop": desktop, **found, **estimates, "gpu_gib": max(readings) / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("desktops", nargs="+", help="whole, GIB or GIB,GIB")
    parser.add_argument("--short-file", action="store_true")
    parser.add_argument("--brief", action="store_true", help="no turns or long answers")
    args = parser.parse_args()
    if args.short_file:
        if not args.model.exists():
            write_short_file(args.model)
        mock.patch("finback.weights.gguf.layout.check_extents").start()  # its tensors overlap
    with tempfile.TemporaryDirectory() as folder:
        for desktop in args.desktops:
            found = run_desktop(args, desktop, Path(folder, "profile.json"))
            rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in found.items()}
            print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    main()
