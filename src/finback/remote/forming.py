"""Forms a cluster from a plan: every node loads its layers at the same time."""

from collections.abc import Callable, Sequence

from finback.core.errors import ClusterError
from finback.core.placement import LOCAL, Placement
from finback.core.progress import Progress
from finback.planner.cluster import ClusterPlan, join_placements
from finback.remote.messages import Assignment
from finback.remote.node import ThisNode
from finback.remote.peer import Peer
from finback.remote.registry import WorkerRegistry
from finback.remote.stage import Cluster, RemoteStage
from finback.remote.steps import shapes_between_nodes
from finback.stage.local import LocalStage
from finback.weights.identity import drafter_identity


def form(
    node: ThisNode,
    registry: WorkerRegistry,
    plan: ClusterPlan,
    peers: Sequence[Peer],
    progress: Progress,
    pause: Callable[[], None],
    *,
    as_planned: bool = False,
) -> tuple[Placement, Cluster]:
    """Load `plan` here and on `peers`, which are in the order of its workers.

    `pause` is called while workers are loading, and may raise to give up. The coordinator probes
    its memory again first, unless it is to load `as_planned`.
    """
    capacity, own = plan.report.placement.capacity, plan.layer_ranges[0]
    registry.settle(peers, _assignments(plan, node))

    def adopt(placement: Placement, local: list[LocalStage]) -> tuple[Placement, Cluster]:
        while (remote := _ready_stages(registry, progress)) is None:
            pause()
        parts = [(s.peer.name, s.peer.placement) for s in remote if s.peer.placement]
        shapes = shapes_between_nodes(capacity)
        cluster = Cluster(local, remote, registry, own.head, shapes)
        return join_placements([(LOCAL, placement), *parts], ""), cluster

    planned = plan.own if as_planned else None
    return node.load(own, capacity, node.options.roundings, progress, adopt, planned)


def _assignments(plan: ClusterPlan, node: ThisNode) -> list[Assignment]:
    drafter = node.checkpoint.drafter
    return [
        Assignment(
            layer_range=layer_range,
            capacity=plan.report.placement.capacity,
            roundings=node.options.roundings,
            activation_bits=node.options.dist_activation_bits,  # type: ignore[arg-type]
            drafter=drafter_identity(drafter) if drafter and layer_range.head else None,
            drafter_blocks=len(drafter.design.layers) if drafter and layer_range.head else 0,
        )
        for layer_range in plan.layer_ranges[1:]
    ]


def _ready_stages(registry: WorkerRegistry, progress: Progress) -> list[RemoteStage] | None:
    """Return the workers' stages once all have loaded, and until then pass on their progress."""
    stages = [RemoteStage(seat) for seat in registry.seats]
    for peer in (stage.peer for stage in stages):
        if peer.failure:
            raise ClusterError(f"Worker {peer.name} could not load its layers. {peer.failure}")
        if loading := peer.loading:
            progress(f"{loading.task} on {peer.name}", loading.done, loading.total)
    return stages if all(stage.peer.ready for stage in stages) else None
