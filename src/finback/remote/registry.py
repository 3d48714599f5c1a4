"""The coordinator's record of its workers: first whoever joins, then a `Seat` for each.

A *seat* is one range of layers, and outlives the workers that run it. While it is vacant there
is an outage, whose deadline is pushed back as a replacement joins and loads.

A re-plan ends the seats and makes new ones. From then on a worker may also *stand by*, with a link
and no layers, for the plan after that.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from finback.core.config import Config
from finback.core.placement import LOCAL, LayerRange
from finback.planner.layer_ranges import gaps
from finback.remote.admission import Ruling, judge_after_replan, judge_newcomer, judge_replacement
from finback.remote.link import Link
from finback.remote.messages import Assignment, Hello, Verdict
from finback.remote.peer import Peer
from finback.stage.interface import Outage
from finback.weights.identity import layers_in

# Only so many replacements extend one outage, or a crash loop would hold requests for ever.
MAX_EXTENDERS = 3

_log = logging.getLogger(__name__)


@dataclass
class Seat:
    """One worker's place in the pipeline, which a replacement takes over when it is lost."""

    assignment: Assignment
    peer: Peer  # the latest, which may be lost
    outage: Outage | None = None
    replacements: int = 0  # during this outage

    @property
    def layer_range(self) -> LayerRange:
        return self.assignment.layer_range


class WorkerRegistry:
    """Decides which workers may join, and tracks them as they load, are lost and are replaced.

    `own` is the coordinator's layers and `workers` the number to wait for, each None if the user
    did not fix it. Every method may be called from any thread.
    """

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, str],
        own: LayerRange | None,
        workers: int | None,
        grace: float,
    ) -> None:
        self.seats: list[Seat] = []
        self._config = config
        self.weights = weights  # the identity of each part; once settled, the workers' too
        self._own = own
        self._workers = workers
        self._grace = grace
        self._peers: list[Peer] = []  # all whose links are not closed yet
        self._joined: set[tuple[str, int]] = set()  # every worker's host and `sid` so far
        self._first_cut: list[LayerRange] = []  # the workers' layers when they first settled
        self._recalled: dict[str, str] | None = None  # the names of those awaited, by instance
        self._lock = threading.RLock()
        self._closed = False
        self._pid = os.getpid()

    def judge(self, hello: Hello) -> Ruling:
        """Decide whether a worker may join, and for which layers. This changes nothing."""
        with self._lock:
            for part, identity in self._weights_with(self._present()).items():
                if hello.weights.get(part, identity) != identity:
                    reason = (
                        f"The worker's weights differ from the coordinator's, in {part}. Every "
                        "node needs the same model file."
                    )
                    return Verdict(decision="refused", reason=reason), None
            if self._recalled is not None:
                if hello.instance in self._recalled:
                    return Verdict(decision="admitted"), None
                return Verdict(decision="wait", reason="The coordinator is planning again."), None
            layer_ranges = [each.layer_range for each in self.seats]
            if layer_ranges != self._first_cut:
                present = [peer.hello.layer_range for peer in self._present()]
                inherited = self._inherited_by(hello)
                return judge_after_replan(hello.layer_range, inherited, self._first_cut, present)
            if layer_ranges:
                vacant = [each.layer_range for each in self.seats if each.peer.link.lost]
                loaded = hello.loaded.layer_range if hello.loaded else None
                return judge_replacement(hello.layer_range, loaded, layer_ranges, vacant)
            taken = [peer.layer_range for peer in self._present()]
        return judge_newcomer(
            hello.layer_range, self._own, taken, workers=self._workers, layers=self._config.layers
        )

    def admit(self, hello: Hello, link: Link) -> None:
        """Register a worker and own its link, or close the link if another took its layers."""
        with self._lock:
            verdict, layer_range = self.judge(hello)
            if verdict.decision != "admitted" or self._closed:
                link.close()
                return
            name = (self._recalled or {}).get(hello.instance) or self._name(hello.host)
            peer = Peer(name, hello, layer_range, link)
            self._peers.append(peer)
            self._joined.add((hello.host, hello.sid))
            layers = f" for layers {layer_range}" if layer_range else ""
            _log.info("%s", f"Worker {peer.name} joined{layers}. {verdict.reason}".strip())
            seat = self._seat_for(layer_range)
            if seat:
                self._update_outage(seat.peer)  # the lost link's thread may be late
                seat.peer = peer
                seat.replacements += 1
                self._update_outage(peer)
            peer.listen(self._update_outage)
        if seat:
            peer.assign(self._config, seat.assignment)

    def gathered(self) -> list[Peer] | None:
        """Return the workers that the cluster starts with, or None while some are missing."""
        with self._lock:
            peers = sorted(self._present(), key=lambda peer: peer.name)
        if self._own is None:
            return peers if len(peers) == self._workers else None
        layer_ranges = [self._own, *(peer.layer_range for peer in peers if peer.layer_range)]
        return None if gaps(layer_ranges, self._config.layers) else peers

    def settle(self, peers: Sequence[Peer], assignments: Sequence[Assignment]) -> None:
        """Make a seat for each gathered worker, and send each worker its assignment."""
        seats = [Seat(*pair) for pair in zip(assignments, peers, strict=True)]
        with self._lock:
            self.weights = self._weights_with(peers)
            self.seats = sorted(seats, key=lambda each: each.layer_range.start)
            self._first_cut = self._first_cut or [each.layer_range for each in self.seats]
            for peer in self._present():
                if peer not in peers:  # it joined during the planning, and will try again
                    peer.link.drop("the layers were already shared out")
        for peer, assignment in zip(peers, assignments, strict=True):
            peer.assign(self._config, assignment)

    def available(self) -> list[Peer]:
        """Return the workers that are ready or standing by, in the order of their layers."""

        def start(peer: Peer) -> int:
            layer_range = peer.hello.layer_range or peer.layer_range
            return layer_range.start if layer_range else self._config.layers

        with self._lock:
            return sorted((p for p in self._peers if p.ready or p.standing_by), key=start)

    @contextmanager
    def recalling(self, peers: Sequence[Peer]) -> Iterator[None]:
        """End the seats, and within the block admit only `peers`, to stand by.

        A link carries one assignment, so those that have had theirs are dropped and dial again.
        """
        with self._lock:
            self._recalled = {peer.hello.instance: peer.name for peer in peers}
            self.seats = []
            for peer in self._present():
                if not (peer.standing_by and peer in peers):
                    peer.missed = True
                    peer.link.drop("the layers are being shared out again")
        try:
            yield
        finally:
            self._recalled = None

    def outage(self) -> Outage | None:
        """Return the outage whose deadline comes first, or None if there is none."""
        return min(self.outages(), key=lambda outage: outage.deadline, default=None)

    def outages(self) -> list[Outage]:
        """Return the outage of each seat that has one."""
        for seat in self.seats:
            # The link's own thread may be stuck in a transfer, and note the loss only later.
            if seat.peer.link.lost:
                self._update_outage(seat.peer)
        return [outage for seat in self.seats if (outage := seat.outage)]

    def is_missing(self, sid: int) -> bool:
        """Whether the worker with that `sid` on this host was lost, and has not rejoined."""
        with self._lock:
            present = {(peer.hello.host, peer.hello.sid) for peer in self._present()}
            return (socket.gethostname(), sid) in self._joined - present

    def tidy(self) -> None:
        """Drop stuck workers and close the links of lost ones. The listener calls this often."""
        with self._lock:  # a worker that is being admitted has not started listening yet
            peers = list(self._peers)
        for peer in peers:
            peer.drop_if_stuck()
            if peer.link.lost:
                peer.link.close()
                with self._lock:
                    self._peers.remove(peer)

    def disconnect(self) -> None:
        if os.getpid() != self._pid:  # a forked child is exiting, and shares its parent's sockets
            return
        with self._lock:
            self._closed = True
            for peer in self._peers:
                peer.link.drop("the coordinator is stopping")

    def _weights_with(self, peers: Sequence[Peer]) -> Mapping[str, str]:
        """Merge all nodes' weight identities, since a node's files may hold only its layers."""
        theirs = {part: each for peer in peers for part, each in peer.hello.weights.items()}
        return {**theirs, **self.weights}

    def _inherited_by(self, hello: Hello) -> LayerRange | None:
        """Find a vacant range that a worker's files hold, and that its `--layers` last ran."""
        held = layers_in(hello.weights, self._config.layers)
        vacant = [
            each.layer_range
            for each in self.seats
            if each.peer.link.lost
            and hello.layer_range in (None, each.peer.hello.layer_range)
            and held.issuperset(each.layer_range.layers)
        ]
        loaded = hello.loaded.layer_range if hello.loaded else None
        return loaded if loaded in vacant else next(iter(vacant), None)

    def _seat_for(self, layer_range: LayerRange | None) -> Seat | None:
        return next((each for each in self.seats if each.layer_range == layer_range), None)

    def _present(self) -> list[Peer]:
        return [peer for peer in self._peers if not peer.link.lost]

    def _name(self, host: str) -> str:
        taken = {LOCAL, *(peer.name for peer in self._present())}
        names = (host if number == 1 else f"{host}-{number}" for number in count(1))
        return next(name for name in names if name not in taken)

    def _update_outage(self, peer: Peer) -> None:
        """Start, extend or end the outage of a worker's seat, according to its latest news."""
        with self._lock:
            seat = next((each for each in self.seats if each.peer is peer), None)
            if peer.link.lost and not (peer.missed or self._closed):
                peer.missed = True
                _log.warning("%s", peer.loss)
            if seat is None:
                return
            deadline = time.monotonic() + self._grace
            if peer.link.lost:
                seat.outage = Outage(peer.loss, seat.outage.deadline if seat.outage else deadline)
            elif peer.ready:
                seat.outage, seat.replacements = None, 0
                _log.info("Worker %s is ready.", peer.name)
            elif seat.outage and seat.replacements <= MAX_EXTENDERS:
                seat.outage = Outage(seat.outage.reason, deadline)
