"""Starts a cluster: gather the workers, plan, and load every node's layers at the same time."""

import logging
import os
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from finback.core.errors import ClusterError
from finback.core.network import is_loopback
from finback.core.placement import LOCAL, LayerRange, Placement
from finback.core.progress import Progress
from finback.planner.cluster import Node, plan_cluster
from finback.planner.layer_ranges import gaps, parse_layer_range
from finback.planner.options import Options
from finback.planner.preflight import place
from finback.remote.admission import spell
from finback.remote.forming import form
from finback.remote.listener import Listener, listen_on
from finback.remote.node import ThisNode
from finback.remote.registry import WorkerRegistry
from finback.remote.replanning import ReplanningCluster
from finback.remote.secret import generate_if_missing, read_secret, secret_path
from finback.remote.spawn import SpawnedWorker
from finback.remote.stage import Cluster
from finback.weights.identity import part_identities
from finback.weights.watch import FileWatch

POLL_SECONDS = 0.05

_log = logging.getLogger(__name__)


def open_cluster(
    node: ThisNode, progress: Progress, watch: FileWatch
) -> tuple[Placement, Cluster | ReplanningCluster]:
    """Start a cluster with `node` as its coordinator, and wait until every worker is ready.

    The wait has no limit, since nodes may start in any order. `--replan` needs the `watch` on the
    model's files, since it loads from them again.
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
        while (peers := registry.gathered()) is None:
            _pause(spawned)
        here = Node(name=LOCAL, hardware=hardware, options=node.options, layer_range=own)
        plan = plan_cluster(node.checkpoint, [here, *(peer.as_node() for peer in peers)])
        _log.info("%s", plan.report.as_text())
        cluster: Cluster | ReplanningCluster
        placement, cluster = formed = form(
            node, registry, plan, peers, progress, lambda: _pause(spawned)
        )
        if options.replan:
            first_cut = sorted(plan.layer_ranges, key=lambda each: each.start) if own else []
            cluster = ReplanningCluster(node, here, first_cut, registry, watch, formed)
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


def _pause(spawned: Sequence[SpawnedWorker]) -> None:
    """Wait a little for the workers, and fail if a spawned one has ended."""
    for worker in spawned:
        if worker.status is not None:
            raise ClusterError(
                f"The worker {worker.command[0]} ended with status {worker.status} before it "
                "was ready."
            )
    time.sleep(POLL_SECONDS)
