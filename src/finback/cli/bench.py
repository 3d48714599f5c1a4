"""Measure prefill and decode speed through the real engine."""

import argparse
import json
import time
from dataclasses import asdict
from itertools import product

from finback.cli.flags import add_model_flags, load_model, model_path, positive
from finback.cli.terminal import note, show
from finback.core.units import format_bytes
from finback.engine import benchmark
from finback.planner.sizing import DEFAULT_CTX, LEAST_DEFAULT_CHUNK

_ROW = "{:>9} {:>8} {:>17} {:>16}\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--depth", type=_counts, default=[2048], metavar="N,N", help="prompt lengths (2048)"
    )
    parser.add_argument(
        "--streams", type=_counts, default=[1], metavar="N,N", help="sequences at once (1)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(args: argparse.Namespace) -> int:
    shapes = list(product(args.depth, args.streams))
    args.max_streams = args.max_streams or max(args.streams)
    args.ctx = args.ctx or _context_for(args)
    begun = time.perf_counter()
    with load_model(args) as model:
        load_s = time.perf_counter() - begun
        capacity, vocab = model.placement.capacity, len(model.vocabulary.tokens)
        for depth, streams in shapes:
            benchmark.check_fits(capacity, depth, streams)
        runs = []
        for depth, streams in shapes:
            note(f"Measuring depth {depth}, streams {streams} ...")
            runs.append(benchmark.measure(model.submit, capacity, vocab, depth, streams))
        peak, experts = model.peak_bytes(), model.expert_report()

    stages = model.placement.stages
    device = ",".join(stage.label for stage in stages)
    cards = ", ".join({s.label: s.device_name for s in stages if s.device_name}.values())

    if args.json:
        report = {
            "device": device,
            "device_name": cards,
            "load_s": load_s,
            "peak_bytes": peak,
            "hot_experts": experts.hot,
            "cold_experts": experts.cold,
            "hit_rate": experts.hit_rate,
            "runs": [asdict(run) for run in runs],
        }
        print(json.dumps(report, indent=2))
        return 0
    where = f"{device} ({cards})" if cards else device
    show(f"{model.name} on {where}: loaded in {load_s:.1f} s, peak {format_bytes(peak)}\n")
    if experts.cold:
        show(f"Experts: {experts}\n")
    show("\n" + _ROW.format("depth", "streams", "prefill tokens/s", "decode tokens/s"))
    for run in runs:
        rates = f"{run.prefill_tok_s:,.0f}", f"{run.decode_tok_s:,.1f}"
        show(_ROW.format(run.depth, run.streams, *rates))
    return 0


def _counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def _context_for(args: argparse.Namespace) -> int | None:
    """The default context if that is enough. The pool holds at least one context's tokens."""
    from finback.weights.checkpoint import open_checkpoint

    streams = max(args.streams)
    chunk = args.chunk or max(LEAST_DEFAULT_CHUNK, 2 * streams)
    needed = benchmark.pool_tokens(max(args.depth), streams, chunk)
    if needed <= DEFAULT_CTX:
        return None
    return min(needed, open_checkpoint(model_path(args)).config.max_context)
