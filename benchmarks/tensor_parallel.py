"""Times one rank of a tensor split alone, and projects a split over four and eight L40S from it.

    python benchmarks/tensor_parallel.py MODEL --device cuda:0

The rank runs its real shard, and a copy on its own device stands in for each collective. So the
tokens are junk, and no bus is timed. The projection keeps the part of the measured step that is
not spent on reading weights, and adds an L40S's reading and the planner's assumed exchanges.
"""

import argparse
import json
import random
import time
from contextlib import closing
from dataclasses import replace

from finback.core.batch import LAST_SAMPLED, Span, pages_for
from finback.core.placement import WHOLE, Capacity, Shard, StagePlacement
from finback.core.sampling import Sampling
from finback.hardware.cards import CARDS
from finback.hardware.devices import probe
from finback.ops.backend import default_backend
from finback.planner.report import calibration
from finback.planner.report.rank_time import exchange_seconds
from finback.planner.report.rates import stage_rates
from finback.planner.report.stage_time import Workload
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.tensor_parallel.exchange import Exchange
from finback.weights.checkpoint import open_checkpoint
from finback.weights.shards import shard_tensor

L40S = CARDS["l40s"]
LAYOUTS = {"4 L40S": (4, 0), "2 nodes of 4 L40S": (4, 2), "8 L40S": (8, 0)}  # ranks, crossings


class LoneRank(Exchange):
    """An exchange in which every other rank is taken to send what this one does."""

    def gather(self, part):
        return part.expand(self.shard.ranks, *part.shape).contiguous()

    def all_to_all(self, rows):
        return rows.clone()


def token_bytes(checkpoint, shard):
    """The mean bytes of weights that a rank reads for a token, without its tables' few rows."""
    config, total = checkpoint.config, 0.0
    for tensor in checkpoint.require(range(config.layers), embedding=False, head=True):
        used = config.experts_used / tensor.shape[0] if "_exps." in tensor.name else 1
        if tensor.format.name != "I32":
            total += used * shard_tensor(checkpoint, tensor, shard).nbytes
    return total


def time_steps(stage, vocab, depth, tokens):
    """Returns the seconds of a prefill of `depth` tokens, and of one decode step after it."""
    pages, sampling = tuple(range(pages_for(depth + tokens))), Sampling(seed=0)
    prompt = random.Random(0).choices(range(vocab), k=depth)

    def launch(start, ids):
        return stage.step([Span(slot=0, start=start, tokens=ids, pages=pages, sampling=sampling)])

    begun = time.perf_counter()
    launch(0, prompt).result()
    prefilled = time.perf_counter()
    previous = launch(depth, [LAST_SAMPLED])
    for position in range(depth + 1, depth + tokens):
        ahead = launch(position, [LAST_SAMPLED])
        previous.result()
        previous = ahead
    assert previous.result()[0].finite
    return prefilled - begun, (time.perf_counter() - prefilled) / tokens


def projections(checkpoint, placement, fixed_seconds):
    work, config = Workload.of(checkpoint), checkpoint.config
    for name, (ranks, crossings) in LAYOUTS.items():
        busiest = work.token_bytes(replace(placement, followers=(placement.device,) * (ranks - 1)))
        parts = {
            "reading_ms": busiest / (calibration.BANDWIDTH_REACHED * L40S.bandwidth),
            "fixed_ms": fixed_seconds,
            "exchanges_ms": config.layers
            * exchange_seconds(ranks, 1, config.hidden_size, L40S.bus),
            "network_ms": crossings * calibration.CROSSING_SECONDS,
        }
        milliseconds = {key: round(1000 * seconds, 2) for key, seconds in parts.items()}
        yield {"layout": name, **milliseconds, "decode_tok_s": round(1 / sum(parts.values()))}


def report(kind, **figures):
    print(json.dumps({"kind": kind, **figures}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--ranks", type=int, default=4, choices=(2, 4, 8))
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()

    checkpoint, shard = open_checkpoint(args.model), Shard(0, args.ranks)
    own, whole = token_bytes(checkpoint, shard), token_bytes(checkpoint, WHOLE)
    report("bytes", ranks=args.ranks, rank=round(own), whole=round(whole), share=own / whole)

    config, ctx, lane = checkpoint.config, args.depth + args.tokens, Lane(args.device)
    placement = StagePlacement(
        device=args.device,
        layers=range(config.layers),
        embedding=True,
        head=True,
        backend=default_backend(on_gpu=args.device != "cpu", roundings=True).name,
        bytes=0,
        budget=0,
    )
    capacity = Capacity(ctx=ctx, chunk=args.depth, slots=1, pages=pages_for(ctx))
    ranks = LoneRank(shard, lane.device)
    with closing(LocalStage(checkpoint, placement, capacity, lane=lane, ranks=ranks)) as stage:
        time_steps(stage, config.vocab, args.depth, 2)
        prefill, step = time_steps(stage, config.vocab, args.depth, args.tokens)
    report("measured", step_ms=round(1000 * step, 3), prefill_tok_s=round(args.depth / prefill))

    if rates := stage_rates(probe([args.device]), placement):
        reading = own / (calibration.BANDWIDTH_REACHED * rates.memory)
        for figures in projections(checkpoint, placement, step - reading):
            report("projection", **figures)


if __name__ == "__main__":
    main()
