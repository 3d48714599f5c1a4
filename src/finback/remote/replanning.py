"""`--replan`: a cluster that shares its layers out again as workers are lost and return.

The engine decides when, since only it knows that no step is under way. A plan is made before
anything is disturbed, so one that is refused leaves the cluster as it was. A thread then unloads
the coordinator's layers, has the workers join again, and forms a cluster as at the start. To the
engine all that is an outage without a deadline, after which sequences resume from the prefix cache.
"""

import logging
import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from finback.core.batch import Batch, Span
from finback.core.errors import ClusterError, FinbackError, WorkerLostError
from finback.core.placement import ExpertReport, LayerRange, Placement
from finback.model.forward import HiddenStates
from finback.planner.cluster import ClusterPlan, Node
from finback.planner.survivors import Survivor, plan_survivors
from finback.remote.forming import form
from finback.remote.node import ThisNode
from finback.remote.peer import Peer
from finback.remote.registry import WorkerRegistry
from finback.remote.stage import Cluster
from finback.stage.interface import Outage, Stage, StageHealth, StepFuture
from finback.stage.watched import watched
from finback.weights.identity import drafter_identity, has_head, layers_in, part_identities
from finback.weights.watch import FileWatch

POLL_SECONDS = 0.05
REJOIN_SECONDS = 30.0  # for a worker whose link was dropped to dial again
RETRY_SECONDS = 300.0  # so that a worker which cannot load does not keep interrupting the service
# The server must be idle for the grace, within these bounds, before it takes a worker back.
MIN_IDLE_SECONDS, MAX_IDLE_SECONDS = 1.0, 30.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Refusal:
    """Why the model could not be loaded with some workers, which are named by their instances."""

    workers: frozenset[str]
    reason: str
    retry_at: float


class _ClosedError(Exception):
    """The model was closed during a re-plan."""


class ReplanningCluster:
    """A `Replannable` stage: one `Cluster` after another, over the same registry of workers.

    `here` is the coordinator as it was before anything was loaded, and `first_cut` is every node's
    layers if the user named them.
    """

    def __init__(
        self,
        node: ThisNode,
        here: Node,
        first_cut: Sequence[LayerRange],
        registry: WorkerRegistry,
        watch: FileWatch,
        formed: tuple[Placement, Cluster],
    ) -> None:
        self.services = ExitStack()
        self.weights = registry.weights
        self._node = node
        self._here = here
        self._first_cut = first_cut
        self._registry = registry
        self._watch = watch
        self._lock = threading.Lock()  # keeps a cluster loaded while another thread reads it
        self._cluster: Cluster | None
        self.placement, self._cluster = formed
        # It is None from the start of a re-plan until the engine resumes.
        self._stepping: Stage | None = watched(self._cluster, self.placement, watch)
        self._thread: threading.Thread | None = None
        self._refusal: _Refusal | None = None
        self._take_back_at = 0.0
        self._closing = threading.Event()

    @property
    def failure(self) -> str | None:
        return cluster.failure if (cluster := self._cluster) else None

    def step(
        self, batch: Batch, hidden: HiddenStates | None = None, *, background: bool = False
    ) -> StepFuture:
        return self._stage().step(batch, hidden, background=background)

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        return self._stage().restore(span, background=background)

    def outage(self) -> Outage | None:
        """Return the outage, which has a deadline only once a re-plan has been refused."""
        if self._thread and self._thread.is_alive():
            return Outage("The layers are being shared out again among the nodes.", math.inf)
        outage = self._registry.outage() if self._cluster else Outage("No layers are loaded.", 0.0)
        if outage is None:
            return None
        if refusal := self._standing_refusal():
            return replace(outage, reason=f"{outage.reason} {refusal.reason}")
        return replace(outage, deadline=math.inf)

    def replan_due(self, idle_seconds: float) -> bool:
        if self._thread and self._thread.is_alive():
            return False
        now, outages = time.monotonic(), self._registry.outages()
        if outages or self._cluster is None:
            # A replacement that is still loading for another seat is worth waiting for.
            return all(now >= each.deadline for each in outages) and not self._standing_refusal()
        enough = min(max(self._node.options.worker_grace, MIN_IDLE_SECONDS), MAX_IDLE_SECONDS)
        returned = any(peer.standing_by for peer in self._registry.available())
        return returned and idle_seconds >= enough and now >= self._take_back_at

    def replan(self) -> Placement | None:
        peers = self._registry.available()
        if any(peer.standing_by for peer in peers):
            self._take_back_at = time.monotonic() + RETRY_SECONDS  # until that has succeeded
        try:
            plan = self._plan(peers)
        except FinbackError as error:
            self._refuse(peers, error)
            return None
        self._stepping = None
        thread = threading.Thread(
            target=self._reform, args=(plan, peers), name="finback-replan", daemon=True
        )
        thread.start()
        self._thread = thread
        return plan.report.placement

    def resume(self) -> None:
        self._refusal = None
        if self._cluster:
            self._cluster.resume()
            self._stepping = watched(self._cluster, self.placement, self._watch)

    def disconnect(self) -> None:
        self._closing.set()
        self._registry.disconnect()

    def peak_bytes(self) -> int:
        with self._lock:
            return self._cluster.peak_bytes() if self._cluster else 0

    def health(self) -> tuple[StageHealth, ...]:
        cluster, down = self._cluster, StageHealth(alive=False, peak_bytes=0)
        return cluster.health() if cluster else (down,) * len(self.placement.stages)

    def expert_report(self) -> ExpertReport:
        with self._lock:
            return self._cluster.expert_report() if self._cluster else ExpertReport()

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self._watch.close)
            closing.callback(self._unload)
            closing.callback(self.services.close)
            self.disconnect()
            if self._thread:
                self._thread.join()

    def _stage(self) -> Stage:
        if self._stepping is None:
            raise WorkerLostError("The layers have been shared out again among the nodes.")
        return self._stepping

    def _plan(self, peers: Sequence[Peer]) -> ClusterPlan:
        checkpoint = self._node.checkpoint
        with self._watch.loading():  # files that can no longer be loaded are no reason to unload
            own = part_identities(checkpoint)
        drafter = drafter_identity(checkpoint.drafter) if checkpoint.drafter else None

        def survivor(node: Node, weights: Mapping[str, str], its_drafter: str | None) -> Survivor:
            layers = layers_in(weights, checkpoint.config.layers)
            return Survivor(node, layers, has_head(weights) and its_drafter == drafter)

        survivors = [survivor(self._here, own, drafter)]
        for peer in peers:
            # A `Hello` tells what a worker held when it joined, which may have changed since.
            node = replace(peer.as_node(), layer_range=peer.hello.layer_range, loaded=None)
            survivors.append(survivor(node, peer.hello.weights, peer.hello.drafter))
        plan = plan_survivors(checkpoint, survivors, self.placement.capacity, self._first_cut)
        _log.warning("Planned again. %s", plan.report.as_text())
        return plan

    def _reform(self, plan: ClusterPlan, peers: list[Peer]) -> None:
        """Load `plan`. If workers are lost on the way, plan again without them."""
        try:
            self._unload()
            left = self._load(plan, peers)
            if len(left) == len(peers):
                self._take_back_at = 0.0
            while len(left) < len(peers):
                peers, left = left, self._load(self._plan(left), left)
        except _ClosedError:
            pass
        except Exception as error:
            if not isinstance(error, FinbackError):
                _log.exception("Re-planning failed")
            self._refuse(self._registry.available(), error)

    def _load(self, plan: ClusterPlan, peers: Sequence[Peer]) -> list[Peer]:
        """Form a cluster, unless some of `peers` are lost first. Returns those that are not."""
        rejoined = self._recall(peers)
        if len(rejoined) < len(peers):
            return rejoined

        def pause() -> None:
            self._pause()
            if any(peer.link.lost for peer in rejoined):
                raise ClusterError("A worker was lost while it loaded.")

        try:
            with ExitStack() as undo:
                with self._watch.loading():
                    progress = self._stop_if_closed
                    placement, cluster = form(
                        self._node, self._registry, plan, rejoined, progress, pause, as_planned=True
                    )
                    undo.callback(cluster.unload)
                undo.pop_all()
        except FinbackError:
            # A worker that is loading would not dial again until it had finished.
            self._pause()
            while not all(peer.ready or peer.standing_by or peer.link.lost for peer in rejoined):
                self._pause()
            left = [peer for peer in rejoined if not peer.link.lost]
            if len(left) == len(rejoined):
                raise
            return left
        self.placement, self._cluster = placement, cluster
        _log.info("The new plan is loaded.")
        return rejoined

    def _recall(self, peers: Sequence[Peer]) -> list[Peer]:
        """Have `peers` join again with no layers, and return those that did, in the same order."""
        deadline = time.monotonic() + REJOIN_SECONDS
        with self._registry.recalling(peers):
            while True:
                present = {peer.hello.instance: peer for peer in self._registry.available()}
                back = [present[p.hello.instance] for p in peers if p.hello.instance in present]
                if len(back) == len(peers) or time.monotonic() > deadline:
                    return back
                self._pause()

    def _unload(self) -> None:
        with self._lock:
            cluster, self._cluster, self._stepping = self._cluster, None, None
        if cluster:
            cluster.unload()

    def _refuse(self, peers: Sequence[Peer], error: Exception) -> None:
        reason = f"The nodes that are left cannot run the model. {error}"
        self._refusal = _Refusal(_instances(peers), reason, time.monotonic() + RETRY_SECONDS)
        _log.error("Re-planning failed. %s", error)

    def _standing_refusal(self) -> _Refusal | None:
        """Return the last refusal, if it is recent and was for the workers that there are now."""
        refusal = self._refusal
        if refusal is None or time.monotonic() >= refusal.retry_at:
            return None
        return refusal if refusal.workers == _instances(self._registry.available()) else None

    def _pause(self) -> None:
        if self._closing.wait(POLL_SECONDS):
            raise _ClosedError

    def _stop_if_closed(self, task: str, done: int, total: int) -> None:
        """Take a load's progress, which is the one way to interrupt it."""
        if self._closing.is_set():
            raise _ClosedError


def _instances(peers: Sequence[Peer]) -> frozenset[str]:
    return frozenset(peer.hello.instance for peer in peers)
