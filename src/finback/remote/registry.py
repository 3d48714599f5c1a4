"""Who the coordinator's workers are: first whoever joins, then one seat for each share.

A seat outlives its workers. While it is empty there is an outage, whose deadline is pushed back
as a replacement joins and loads.
"""

import logging
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from finback.core.config import Config
from finback.core.placement import LOCAL, LayerRange
from finback.planner.layer_ranges import gaps
from finback.remote.admission import Ruling, judge_newcomer, judge_replacement
from finback.remote.link import Link
from finback.remote.messages import Assignment, Hello, Verdict
from finback.remote.peer import Peer
from finback.stage.interface import Outage

MAX_EXTENDERS = 3  # replacements that may extend one outage, lest a crash loop hold requests

_log = logging.getLogger(__name__)


@dataclass
class WorkerSlot:
    assignment: Assignment
    peer: Peer  # the latest, which may be lost
    outage: Outage | None = None
    replacements: int = 0  # during this outage


class WorkerRegistry:
    """Every method may be called from any thread."""

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, str],
        own: LayerRange | None,
        workers: int | None,
        grace: float,
    ) -> None:
        self.worker_slots: list[WorkerSlot] = []
        self._config = config
        self.weights = weights  # the identity of each part; once settled, the workers' too
        self._own = own
        self._workers = workers
        self._grace = grace
        self._peers: list[Peer] = []  # all whose links are not closed yet
        self._joined: set[tuple[str, int]] = set()  # every worker's host and session so far
        self._lock = threading.RLock()
        self._closed = False

    def judge(self, hello: Hello) -> Ruling:
        with self._lock:
            for part, identity in self._weights_with(self._present()).items():
                if hello.weights.get(part, identity) != identity:
                    reason = (
                        f"The worker's weights differ from the coordinator's, in {part}. Every "
                        "node needs the same model file."
                    )
                    return Verdict(decision="refused", reason=reason), None
            if self.worker_slots:
                layer_ranges = [
                    worker_slot.assignment.layer_range for worker_slot in self.worker_slots
                ]
                vacant = [
                    worker_slot.assignment.layer_range
                    for worker_slot in self.worker_slots
                    if worker_slot.peer.link.lost
                ]
                loaded = hello.loaded.layer_range if hello.loaded else None
                return judge_replacement(hello.layer_range, loaded, layer_ranges, vacant)
            taken = [peer.layer_range for peer in self._present()]
        return judge_newcomer(
            hello.layer_range, self._own, taken, workers=self._workers, layers=self._config.layers
        )

    def admit(self, hello: Hello, link: Link) -> None:
        """Takes over the link. Another worker may have been quicker since this one was judged."""
        with self._lock:
            verdict, layer_range = self.judge(hello)
            if verdict.decision != "admitted" or self._closed:
                link.close()
                return
            peer = Peer(self._name(hello.host), hello, layer_range, link)
            self._peers.append(peer)
            self._joined.add((hello.host, hello.session))
            layers = f" for layers {layer_range}" if layer_range else ""
            _log.info("%s", f"Worker {peer.name} joined{layers}. {verdict.reason}".strip())
            worker_slot = next(
                (
                    worker_slot
                    for worker_slot in self.worker_slots
                    if worker_slot.assignment.layer_range == layer_range
                ),
                None,
            )
            if worker_slot:
                self._note(worker_slot.peer)  # its predecessor's thread may not have got to that
                worker_slot.peer, worker_slot.replacements = peer, worker_slot.replacements + 1
                self._note(peer)
            peer.listen(self._note)
        if worker_slot:
            peer.assign(self._config, worker_slot.assignment)

    def gathered(self) -> list[Peer] | None:
        """The first workers, once there are enough."""
        with self._lock:
            peers = sorted(self._present(), key=lambda peer: peer.name)
        if self._own is None:
            return peers if len(peers) == self._workers else None
        layer_ranges = [self._own, *(peer.layer_range for peer in peers if peer.layer_range)]
        return None if gaps(layer_ranges, self._config.layers) else peers

    def settle(self, peers: Sequence[Peer], assignments: Sequence[Assignment]) -> None:
        worker_slots = [WorkerSlot(*pair) for pair in zip(assignments, peers, strict=True)]
        with self._lock:
            self.weights = self._weights_with(peers)
            self.worker_slots = sorted(
                worker_slots, key=lambda worker_slot: worker_slot.assignment.layer_range.start
            )
            for peer in self._present():
                if peer not in peers:  # it joined during the planning, and will try again
                    peer.link.drop("the layers were already shared out")
        for peer, assignment in zip(peers, assignments, strict=True):
            peer.assign(self._config, assignment)

    def outage(self) -> Outage | None:
        for worker_slot in self.worker_slots:
            if (
                worker_slot.peer.link.lost
            ):  # its own thread may be stuck in a transfer for a while yet
                self._note(worker_slot.peer)
        outages = [outage for worker_slot in self.worker_slots if (outage := worker_slot.outage)]
        return min(outages, key=lambda outage: outage.deadline, default=None)

    def is_missing(self, session: int) -> bool:
        """Whether the worker in that session of this host was lost, and has not rejoined."""
        with self._lock:
            present = {(peer.hello.host, peer.hello.session) for peer in self._present()}
            return (socket.gethostname(), session) in self._joined - present

    def tidy(self) -> None:
        """To be called now and then: gives up on stuck workers, and frees lost ones' links."""
        for peer in list(self._peers):
            peer.drop_if_stuck()
            if peer.link.lost:
                peer.link.close()
                with self._lock:
                    self._peers.remove(peer)

    def disconnect(self) -> None:
        with self._lock:
            self._closed = True
            for peer in self._peers:
                peer.link.drop("the coordinator is stopping")

    def _weights_with(self, peers: Sequence[Peer]) -> Mapping[str, str]:
        """A node's files may hold only its own layers."""
        theirs = {part: each for peer in peers for part, each in peer.hello.weights.items()}
        return {**theirs, **self.weights}

    def _present(self) -> list[Peer]:
        return [peer for peer in self._peers if not peer.link.lost]

    def _name(self, host: str) -> str:
        taken = {LOCAL, *(peer.name for peer in self._present())}
        names = (host if number == 1 else f"{host}-{number}" for number in count(1))
        return next(name for name in names if name not in taken)

    def _note(self, peer: Peer) -> None:
        with self._lock:
            worker_slot = next(
                (worker_slot for worker_slot in self.worker_slots if worker_slot.peer is peer), None
            )
            if peer.link.lost and not (peer.missed or self._closed):
                peer.missed = True
                _log.warning("%s", peer.loss)
            if worker_slot is None:
                return
            deadline = time.monotonic() + self._grace
            if peer.link.lost:
                worker_slot.outage = Outage(
                    peer.loss, worker_slot.outage.deadline if worker_slot.outage else deadline
                )
            elif peer.ready:
                worker_slot.outage, worker_slot.replacements = None, 0
                _log.info("Worker %s is ready.", peer.name)
            elif worker_slot.outage and worker_slot.replacements <= MAX_EXTENDERS:
                worker_slot.outage = Outage(worker_slot.outage.reason, deadline)
