"""Parts of a placement, each with what a `Game` must see it do."""

import os
import signal
from collections import Counter
from dataclasses import asdict, replace

import torch

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.engine.scheduler import Scheduler
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton import kernel_sets
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Launcher
from finback.remote import replanning
from finback.stage import assemble
from finback.stage.footprint import StageFootprint
from finback.stage.local import LocalStage
from finback.stage.offload import assisted, footprint, layer, source
from finback.stage.offload.cache import ExpertCache
from finback.stage.tensor_parallel.exchange import Exchange
from support import interpreter
from support.game import count_calls
from support.offload import favour_the_cpu, swap_eagerly
from support.ranks import followers_of
from support.residency import plain_fetch
from support.waiting import PATIENCE, eventually


class SlottedReference(ReferenceOps, TritonOps):
    """The reference, on whatever bytes are in the expert slots. A job that it skips is NaN."""

    def __init__(self, config, device, target):
        ReferenceOps.__init__(self, config, device, roundings=False)
        self.launch = Launcher(target, device)

    def most_int8_jobs(self, experts, num_tokens):
        return num_tokens

    def moe(self, x, weights, routing):
        outputs = ReferenceOps.moe(self, x, weights, routing)
        if routing is not None and weights.slots is not None:
            outputs[weights.slots[routing.experts.long()] < 0] = torch.nan
        return outputs


class Tiers:
    """The first stage has so many `hot` and `pinned` experts a layer, and the rest on the disk.

    The planner would never offload a model so small, so its placement is changed as it loads.
    Without a GPU, the kernels that plan the fetches run in Triton's interpreter.
    """

    def __init__(self, patch, *, hot, pinned):
        self._hot, self._pinned, self._seen = hot, pinned, Counter()
        patch.setattr(assemble, "LocalStage", self._open)
        # These leave some hot slots that are never lent, and so some experts anchored.
        patch.setattr(StageFootprint, "borrowed", lambda *_: 0)
        patch.setattr(footprint, "STAGED_TOKENS", 1)
        patch.setattr(footprint, "TRANCHE_EXPERTS", hot)
        patch.setattr(layer, "MIN_FETCH_ALL_TOKENS", 96)
        swap_eagerly(patch)
        count_calls(patch, ExpertCache, "step", self._seen, "in a loan", self._is_in_a_loan)
        self._patch = patch

    def goals(self, game):
        seen = self._seen
        seen |= asdict(game.model._stage.expert_report())  # a re-plan starts these afresh
        goals = {
            "an expert on the device": (seen["hits"], None),
            "an expert from RAM": (seen["misses"] > seen["on_cpu"] + seen["from_disk"], None),
            "an expert from the disk": (seen["from_disk"], None),
            "an expert that the CPU computed": (seen["on_cpu"], None),
        }
        if game.model.placement.capacity.chunk > MAX_GRAPH_TOKENS:
            goals["a decode while a prompt has hot slots"] = seen["in a loan"], game.interrupt
        return goals

    @staticmethod
    def _is_in_a_loan(cache, num_tokens):
        return layer.is_small(num_tokens) and cache._loans.borrowers

    def _open(self, checkpoint, placement, capacity, **options):
        if not placement.embedding:
            return LocalStage(checkpoint, placement, capacity, **options)
        on_gpu, layers = placement.device != "cpu", placement.layers
        if not on_gpu:
            self._stand_in_for_a_gpu()
        hybrid = replace(
            placement,
            backend="triton",
            hot_experts=len(layers) * self._hot,
            cold_experts=len(layers) * (checkpoint.config.experts - self._hot),
            pinned_bytes=self._pinned * sum(map(checkpoint.expert_bytes, layers)),
            direct_reads=True,
            whole_layer_staging=False,
            host_embedding=on_gpu,
            prompt_graphs=False,
            cpu_assists=True,
            exact_assist=on_gpu,
        )
        stage = LocalStage(checkpoint, hybrid, capacity, **options)
        with stage.lane.current():
            favour_the_cpu(stage)
        return stage

    def _stand_in_for_a_gpu(self):
        patch = self._patch
        if kernel_sets.TritonOps is not SlottedReference:
            interpreter.repair(patch)
            patch.setattr(kernel_sets, "TritonOps", SlottedReference)
            patch.setattr(source, "fetch", plain_fetch)
            patch.setattr(assisted, "TIMED_ROUNDS", 1)
            patch.setattr(assisted, "WAKING_SECONDS", 0)


class Ranks:
    """A tensor split in this process."""

    def __init__(self, patch):
        self._seen = Counter()
        count_calls(patch, Exchange, "all_reduce", self._seen, "sums")

    def goals(self, game):
        return {"a sum over the ranks": (self._seen["sums"], None)}


class Workers:
    """Two workers of a coordinator with `--replan`, of which the last is a tensor split.

    Three losses in all are too few for the engine to give up on a request.
    """

    def __init__(self, patch, nodes, path, layer_ranges, flags):
        self._nodes, self._path, self._flags = nodes, path, flags
        self._plain, self._split = layer_ranges
        self._processes = {layers: self._start(layers) for layers in layer_ranges}
        self._seen, self._deserter = Counter(), None
        count_calls(patch, Scheduler, "start_over", self._seen, "lost")
        patch.setattr(replanning, "MAX_IDLE_SECONDS", 0)

    def goals(self, game):
        seen, answers = self._seen, game.seen["length"]
        moves = {
            "a worker replaced": self._replace_worker,
            "a rank replaced": self._replace_rank,
            "a re-plan": self._desert,
        }
        if self._deserter:  # the others need every worker
            moves = dict.fromkeys(moves)
            ready = answers > seen["answers before"] + 1
            moves["a worker taken back"] = self._take_back if ready else None
        goals = {
            name: (seen[name], move and (lambda name=name, move=move: self._make(game, name, move)))
            for name, move in moves.items()
        }
        return goals | {"an answer after the last change": (answers > seen["answers before"], None)}

    def _make(self, game, name, move):
        eventually(lambda: game.model.failure is None)
        move(game)
        self._seen[name] += 1
        self._seen["answers before"] = game.seen["length"]

    def _replace_worker(self, game):
        self._lose(game, self._processes[self._plain].pid)
        self._processes[self._plain] = self._start(self._plain)

    def _replace_rank(self, game):
        worker = self._processes[self._split]
        self._lose(game, *followers_of(worker.pid))
        assert worker.status() == 1
        self._processes[self._split] = self._start(self._split)

    def _desert(self, game):
        registry = game.model._stage._registry
        self._deserter, registry._grace = game.rng.choice([self._plain, self._split]), 0
        self._lose(game, self._processes[self._deserter].pid)
        eventually(lambda: serves_on(game.model) == 2)
        registry._grace = PATIENCE

    def _take_back(self, game):
        layers, self._deserter = self._deserter, None
        self._processes[layers] = self._start(layers)
        eventually(lambda: serves_on(game.model) == 3)
        assert game.model.placement.stages[-1].followers

    def _lose(self, game, pid):
        """Kills a process during an answer, and waits until the engine has noticed."""
        game.start_answer(game.rng.choice(game.scripts))
        before = self._seen["lost"]
        os.kill(pid, signal.SIGKILL)
        game.submit(game.rng.choice(game.scripts))
        eventually(lambda: self._seen["lost"] > before)

    def _start(self, layers):
        ranks = 2 if layers == self._split else 1
        flags = ["--backend", "reference", "--tensor-parallel", ranks, *self._flags]
        return self._nodes.worker(self._path, layers, *flags, devices=",".join(["cpu"] * ranks))


def serves_on(model):
    """The number of nodes, or 0 in an outage."""
    nodes = len({stage.node for stage in model.placement.stages})
    return 0 if model.failure else nodes
