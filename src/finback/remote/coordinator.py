"""Starts a cluster: gather the workers, plan, and load every node's layers at the same time."""

import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from finback.core.errors import ClusterError
from finback.core.placement import LOCAL, LayerRange, Placement
from finback.core.progress import Progress
from finback.planner.cluster import ClusterPlan, Node, join_placements, plan_cluster
from finback.planner.layer_ranges import gaps, parse_layer_range
from finback.planner.options import Options
from finback.planner.preflight import place
from finback.remote.admission import spell
from finback.remote.listener import Listener, is_loopback, listen_on
from finback.remote.messages import Assignment
from finback.remote.node import ThisNode
from finback.remote.peer import Peer
from finback.remote.registry import WorkerRegistry
from finback.remote.secret import generate_if_missing, read_secret, secret_path
from finback.remote.spawn import SpawnedWorker
from finback.remote.stage import Cluster, RemoteStage
from finback.remote.steps import shapes_between_nodes
from finback.stage.local import LocalStage
from finback.weights.identity import drafter_identity, part_identities

POLL_SECONDS = 0.05

_log = logging.getLogger(__name__)

Awaited = TypeVar("Awaited")


def open_cluster(node: ThisNode, progress: Progress) -> tuple[Placement, Cluster]:
    """Start a cluster with `node` as its coordinator, and wait until every worker is ready.

    The wait has no limit, since nodes may start in any order.
    """
    config, options = node.checkpoint.config, node.options
    own = None  # the coordinator's layers, if the user named them
    if options.layers is not None:
        own = parse_layer_range(options.layers, config.layers, coordinator=True)
        place(node.checkpoint, node.options, own)  # a mistake here should not wait for the workers
    else:
        node.checkpoint.require(range(config.layers), embedding=True, head=True)
    with ExitStack() as services:
        registry, spawned = _start_listening(node, options, own, services)
        hardware = node.survey(measure=own is None)
        peers = _wait(registry.gathered, spawned)
        here = Node(name=LOCAL, hardware=hardware, options=node.options, layer_range=own)
        plan = plan_cluster(node.checkpoint, [here, *map(_as_node, peers)])
        _log.info("%s", plan.report.as_text())
        registry.settle(peers, _assignments(plan, node, options.dist_activation_bits))

        def adopt(placement: Placement, local: list[LocalStage]) -> tuple[Placement, Cluster]:
            remote = _wait(lambda: _ready_stages(registry, progress), spawned)
            parts = [(s.peer.name, s.peer.placement) for s in remote if s.peer.placement]
            shapes = shapes_between_nodes(config, capacity)
            cluster = Cluster(local, remote, registry, plan.layer_ranges[0].head, shapes)
            return join_placements([(LOCAL, placement), *parts], ""), cluster

        capacity = plan.report.placement.capacity
        placement, cluster = node.load(
            plan.layer_ranges[0], capacity, node.options.roundings, progress, adopt
        )
        for worker in spawned:
            worker.supervise()
        cluster.services.push(services.pop_all())
    return placement, cluster


def _start_listening(
    node: ThisNode, options: Options, own: LayerRange | None, services: ExitStack
) -> tuple[WorkerRegistry, list[SpawnedWorker]]:
    """Listen for workers and spawn any that were asked for. `services` ends all of that."""
    checkpoint, count = node.checkpoint, options.worker_count
    listener = services.enter_context(listen_on(options.listen_address))
    host, port, *_ = listener.getsockname()
    if path := secret_path(options.secret_file, loopback=is_loopback(host)):
        generate_if_missing(path)
    identity = part_identities(checkpoint)
    registry = WorkerRegistry(checkpoint.config, identity, own, count, options.worker_grace)
    services.enter_context(closing(Listener(listener, read_secret(path), registry)))
    wanted = f"layers {spell(gaps([own], checkpoint.config.layers))}" if own else f"{count} to join"
    _log.info("Listening for workers at %s %d, and waiting for %s.", host, port, wanted)
    arguments = _worker_arguments(checkpoint.path, listener, path)
    if checkpoint.drafter:
        arguments += ["--draft", str(checkpoint.drafter.checkpoint.path)]
    programs = map(os.path.expanduser, options.worker_programs)
    return registry, [
        services.enter_context(closing(SpawnedWorker([program, *arguments], registry.is_missing)))
        for program in programs
    ]


def _worker_arguments(model: Path, listener: socket.socket, secret: Path | None) -> list[str]:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    arguments = ["worker", str(model), "--coordinator", host, str(port), "--until-stdin-closes"]
    return [*arguments, "--secret-file", str(secret)] if secret else arguments


def _as_node(peer: Peer) -> Node:
    hello = peer.hello
    held = hello.loaded
    return Node(
        name=peer.name,
        hardware=hello.hardware,
        options=hello.options,
        layer_range=peer.layer_range,
        loaded=(held.layer_range, held.capacity) if held else None,
    )


def _assignments(plan: ClusterPlan, node: ThisNode, bits: int) -> list[Assignment]:
    drafter = node.checkpoint.drafter
    return [
        Assignment(
            layer_range=layer_range,
            capacity=plan.report.placement.capacity,
            roundings=node.options.roundings,
            activation_bits=bits,  # type: ignore[arg-type]
            drafter=drafter_identity(drafter) if drafter and layer_range.head else None,
            drafter_blocks=len(drafter.design.layers) if drafter and layer_range.head else 0,
        )
        for layer_range in plan.layer_ranges[1:]
    ]


def _ready_stages(registry: WorkerRegistry, progress: Progress) -> list[RemoteStage] | None:
    """Return the workers' stages once all have loaded, and until then pass on their progress."""
    stages = [RemoteStage(worker_slot) for worker_slot in registry.worker_slots]
    for peer in (stage.peer for stage in stages):
        if peer.failure:
            raise ClusterError(f"Worker {peer.name} could not load its layers. {peer.failure}")
        if loading := peer.loading:
            progress(f"{loading.task} on {peer.name}", loading.done, loading.total)
    return stages if all(stage.peer.ready for stage in stages) else None


def _wait(poll: Callable[[], Awaited | None], spawned: Sequence[SpawnedWorker]) -> Awaited:
    """Call `poll` until it returns something, and fail if a spawned worker ends meanwhile."""
    while (found := poll()) is None:
        for worker in spawned:
            if worker.status is not None:
                raise ClusterError(
                    f"The worker {worker.command[0]} ended with status {worker.status} before it "
                    "was ready."
                )
        time.sleep(POLL_SECONDS)
    return found
