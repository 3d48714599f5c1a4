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
from finback.core.batch import PAGE_TOKENS
from finback.core.errors import OptionError
from finback.core.placement import ExpertReport
from finback.core.units import format_bytes
from finback.core.user_input import positive
from finback.engine.benchmark import agents, rates, turns
from finback.planner.memory.capacity import DEFAULT_CTX, MIN_DEFAULT_CHUNK
from finback.planner.options import Options

if TYPE_CHECKING:
    from finback.api import Model

_LINE = "{:>9} {:>8} {:>17} {:>16}\n"
_TURN_LINE = "{:>9} {:>11} {:>17}\n"


@dataclass(frozen=True, kw_only=True)
class _Results:
    """What one `bench` command measured, apart from its profile."""

    name: str
    device: str
    cards: str
    load_s: float
    first_token_s: float | None
    peak: int
    experts: ExpertReport
    runs: list[rates.Throughput]
    turns: list[turns.TurnLatency]
    agents: agents.AgentRun | None

    def as_json(self) -> dict[str, object]:
        report: dict[str, object] = {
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
        if self.turns:
            report["turns"] = [asdict(turn) for turn in self.turns]
        if self.agents:
            report["agents"] = asdict(self.agents)
        return report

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
            speeds = f"{run.prefill_tok_s:,.0f}", f"{run.decode_tok_s:,.1f}"
            text += _LINE.format(run.depth, run.streams, *speeds)
        if self.turns:
            text += "\n" + _TURN_LINE.format("depth", "new tokens", "first token ms")
        for turn in self.turns:
            text += _TURN_LINE.format(turn.depth, turn.tokens, f"{1000 * turn.ttft_s:,.1f}")
        if self.agents:
            text += "\n" + _agents_text(self.agents)
        return text


def _agents_text(run: agents.AgentRun) -> str:
    noun = "agents" if run.agents > 1 else "agent"
    return (
        f"{run.agents} {noun}: {run.output_tok_s:,.1f} output tokens/s\n"
        f"First token: {1000 * run.ttft_p50_s:,.0f} ms at p50, "
        f"{1000 * run.ttft_p95_s:,.0f} ms at p95\n"
        f"Between tokens: {1000 * run.itl_p99_s:,.0f} ms at p99\n"
    )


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
        "--turn",
        type=_counts,
        default=[],
        metavar="N,N",
        help="also time the first token of N new tokens after --depth cached ones",
    )
    parser.add_argument(
        "--agents", type=positive, default=0, metavar="N", help="also run N coding agents at once"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also time each op against the device's limits"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(args: argparse.Namespace) -> int:
    if args.profile and Options(**load_options(args)).wants_workers:
        raise OptionError("--profile cannot time a worker's ops. Run it without workers.")
    if args.profile and (args.tensor_parallel or 1) > 1:
        raise OptionError("--profile cannot time a rank's ops. Leave out --tensor-parallel.")
    if (args.turn or args.agents) and not args.prefix_cache:
        raise OptionError("--turn and --agents need the prefix cache. Leave out --no-prefix-cache.")
    args.max_streams = args.max_streams or max(*args.streams, args.agents)
    args.ctx = args.ctx or _context_for(args)
    begun = time.perf_counter()
    with load_model(args) as model:
        results = _measure(model, args, load_s=time.perf_counter() - begun)
        report = results.as_json()
        if not args.json:
            show(results.as_text())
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


def _measure(model: Model, args: argparse.Namespace, load_s: float) -> _Results:
    capacity, vocab = model.placement.capacity, len(model.vocabulary.tokens)
    shapes = list(product(args.depth, args.streams))
    for depth, num_seqs in shapes:
        rates.check_fits(capacity, depth, num_seqs)
    if args.turn:
        turns.check_fits(capacity, max(args.depth), max(args.turn))
    if scripts := agents.scripts_for(args.agents):
        agents.check_fits(capacity, scripts)
    first_token_s = rates.first_token_seconds(model.submit, vocab)
    runs = []
    for depth, num_seqs in shapes:
        note(f"Measuring depth {depth}, streams {num_seqs} ...")
        runs.append(rates.measure(model.submit, capacity, vocab, depth, num_seqs))
    timed_turns = _measure_turns(model, args.depth, args.turn) if args.turn else []
    agent_run = _measure_agents(model, scripts) if scripts else None
    stages = model.placement.stages
    return _Results(
        name=model.name,
        device=",".join(stage.label for stage in stages),
        cards=", ".join({s.label: s.device_name for s in stages if s.device_name}.values()),
        load_s=load_s,
        first_token_s=first_token_s,
        peak=model.peak_bytes(),
        experts=model.expert_report(),
        runs=runs,
        turns=timed_turns,
        agents=agent_run,
    )


def _measure_turns(model: Model, depths: list[int], lengths: list[int]) -> list[turns.TurnLatency]:
    measured = []
    for depth in depths:
        note(f"Measuring turns at depth {depth} ...")
        history = turns.History(model.submit, len(model.vocabulary.tokens), depth)
        measured += [history.measure(tokens) for tokens in lengths]
    return measured


def _measure_agents(model: Model, scripts: list[agents.Script]) -> agents.AgentRun:
    needed, pool = agents.pool_tokens(scripts), model.placement.capacity.pages * PAGE_TOKENS
    if needed > pool:
        note(f"The pool holds {pool:,} of the agents' {needed:,} tokens, so some wait in host RAM.")
    histories = sum(script.history for script in scripts)
    note(f"Reading {histories:,} tokens of history, and then measuring the agents ...")
    return agents.measure(model.submit, len(model.vocabulary.tokens), scripts)


def _counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def _context_for(args: argparse.Namespace) -> int | None:
    """Choose a `--ctx` for the runs, or None if the default will do.

    The KV pool holds at least one context, so a context of all the runs' tokens makes them fit.
    """
    from finback.weights.checkpoint import open_checkpoint

    num_seqs = max(args.streams)
    chunk = args.chunk or max(MIN_DEFAULT_CHUNK, 2 * num_seqs)
    needed = rates.ample_pool_tokens(max(args.depth), num_seqs, chunk)
    if args.turn:
        needed = max(needed, turns.context_tokens(max(args.depth), max(args.turn)))
    needed = max(needed, agents.pool_tokens(agents.scripts_for(args.agents)))
    needed = min(needed, args.pool_tokens or needed)
    if needed <= DEFAULT_CTX:
        return None
    return min(needed, open_checkpoint(model_path(args)).config.max_context)
