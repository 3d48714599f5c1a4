"""Measure prefill and decode speed through the real engine."""

from __future__ import annotations

import argparse
import json
import time
from dataclasses import asdict, dataclass
from itertools import product
from typing import TYPE_CHECKING

from finback.cli.flags import LOADING_FLAGS, add_model_flags, load_model, load_options, model_path
from finback.cli.terminal import note, show
from finback.core.errors import OptionError
from finback.core.placement import ExpertReport
from finback.core.units import format_bytes
from finback.core.user_input import positive
from finback.engine import benchmark
from finback.planner.memory.capacity import DEFAULT_CTX, MIN_DEFAULT_CHUNK
from finback.planner.options import Options

if TYPE_CHECKING:
    from finback.api import Model

_LINE = "{:>9} {:>8} {:>17} {:>16}\n"


@dataclass(frozen=True, kw_only=True)
class _Rates:
    """What one `bench` command measured, apart from its profile."""

    name: str
    device: str
    cards: str
    load_s: float
    first_token_s: float | None
    peak: int
    experts: ExpertReport
    runs: list[benchmark.Run]

    def as_json(self) -> dict[str, object]:
        return {
            "device": self.device,
            "device_name": self.cards,
            "load_s": self.load_s,
            "first_token_s": self.first_token_s,
            "peak_bytes": self.peak,
            "hot_experts": self.experts.hot,
            "cold_experts": self.experts.cold,
            "hit_rate": self.experts.hit_rate,
            "runs": [asdict(run) for run in self.runs],
        }

    def as_text(self) -> str:
        where = f"{self.device} ({self.cards})" if self.cards else self.device
        text = f"{self.name} on {where}: loaded in {self.load_s:.1f} s, "
        if self.first_token_s is not None:
            text += f"first token {self.first_token_s:.1f} s after the command, "
        text += f"peak {format_bytes(self.peak)}\n"
        if self.experts.cold:
            text += f"Experts: {self.experts}\n"
        text += "\n" + _LINE.format("depth", "streams", "prefill tokens/s", "decode tokens/s")
        for run in self.runs:
            rates = f"{run.prefill_tok_s:,.0f}", f"{run.decode_tok_s:,.1f}"
            text += _LINE.format(run.depth, run.streams, *rates)
        return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, LOADING_FLAGS - {"draft", "speculation"})
    parser.set_defaults(speculation=False)
    parser.add_argument(
        "--depth", type=_counts, default=[2048], metavar="N,N", help="prompt lengths (2048)"
    )
    parser.add_argument(
        "--streams", type=_counts, default=[1], metavar="N,N", help="sequences at once (1)"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also time each op against the device's limits"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(args: argparse.Namespace) -> int:
    if args.profile and Options(**load_options(args)).wants_workers:
        raise OptionError("--profile cannot time a worker's ops. Run it without workers.")
    args.max_streams = args.max_streams or max(args.streams)
    args.ctx = args.ctx or _context_for(args)
    begun = time.perf_counter()
    with load_model(args) as model:
        rates = _measure(model, args, load_s=time.perf_counter() - begun)
        report = rates.as_json()
        if not args.json:
            show(rates.as_text())
        try:
            if args.profile:
                from finback.profiling.steps import profile_and_close  # imports torch

                note("Profiling ...")
                profile = profile_and_close(model, args.depth, args.streams)
                report["profile"] = profile.as_json()
                if not args.json:
                    show("\n" + profile.as_text())
        finally:  # a profile that fails does not take the rates with it
            if args.json:
                show(json.dumps(report, indent=2) + "\n")
    return 0


def _measure(model: Model, args: argparse.Namespace, load_s: float) -> _Rates:
    capacity, vocab = model.placement.capacity, len(model.vocabulary.tokens)
    shapes = list(product(args.depth, args.streams))
    for depth, num_seqs in shapes:
        benchmark.check_fits(capacity, depth, num_seqs)
    first_token_s = benchmark.first_token_seconds(model.submit, vocab)
    runs = []
    for depth, num_seqs in shapes:
        note(f"Measuring depth {depth}, streams {num_seqs} ...")
        runs.append(benchmark.measure(model.submit, capacity, vocab, depth, num_seqs))
    stages = model.placement.stages
    return _Rates(
        name=model.name,
        device=",".join(stage.label for stage in stages),
        cards=", ".join({s.label: s.device_name for s in stages if s.device_name}.values()),
        load_s=load_s,
        first_token_s=first_token_s,
        peak=model.peak_bytes(),
        experts=model.expert_report(),
        runs=runs,
    )


def _counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def _context_for(args: argparse.Namespace) -> int | None:
    """Choose a `--ctx` for the runs, or None if the default will do.

    The KV pool holds at least one context, so a context of all the runs' tokens makes them fit.
    """
    from finback.weights.checkpoint import open_checkpoint

    num_seqs = max(args.streams)
    chunk = args.chunk or max(MIN_DEFAULT_CHUNK, 2 * num_seqs)
    needed = benchmark.pool_tokens(max(args.depth), num_seqs, chunk)
    if needed <= DEFAULT_CTX:
        return None
    return min(needed, open_checkpoint(model_path(args)).config.max_context)
