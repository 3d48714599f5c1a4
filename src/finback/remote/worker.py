"""A worker: joins a coordinator, loads what it is told, runs steps, and joins the next one."""

import gc
import logging
import math
import os
import secrets
import socket
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NoReturn

from finback.core.errors import ClusterError, EngineError, FinbackError, LinkError
from finback.core.network import is_loopback, resolve
from finback.core.placement import LayerRange, Placement
from finback.core.progress import Progress
from finback.core.user_input import Address
from finback.planner.layer_ranges import parse_layer_range
from finback.planner.report.summary import Report
from finback.remote.handshake import DIAL_SECONDS, WORKER, Handshake
from finback.remote.link import Link
from finback.remote.messages import (
    Assignment,
    Failed,
    Hello,
    Loading,
    Verdict,
)
from finback.remote.node import ThisNode
from finback.remote.secret import read_secret, secret_path
from finback.remote.session import Session
from finback.remote.steps import StepCodec, shapes_between_nodes
from finback.stage.local import LocalStage
from finback.stage.pipeline.pipeline import Pipeline
from finback.stage.watched import needs_files
from finback.weights.identity import drafter_identity, part_identities
from finback.weights.watch import FileWatch

RETRY_SECONDS = 0.5
PROGRESS_SECONDS = 0.25

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loaded:
    """The stages that a worker holds, and the assignment for which it loaded them."""

    assignment: Assignment
    placement: Placement
    pipeline: Pipeline

    def serves(self, wanted: Assignment) -> bool:
        held = self.assignment
        same = (held.layer_range, held.roundings) == (wanted.layer_range, wanted.roundings)
        return same and held.capacity.covers(wanted.capacity)


class Worker:
    """A process that runs a range of layers for one coordinator after another.

    It keeps its weights when a coordinator is lost, and loads again only if the next one assigns
    other layers or larger sizes.
    """

    def __init__(self, node: ThisNode, coordinator: Address, watch: FileWatch) -> None:
        self._watch = watch
        self._node = node
        self._coordinator = coordinator
        layers, num_layers = node.options.layers, node.checkpoint.config.layers
        self._layer_range = None
        if layers is not None:
            self._layer_range = parse_layer_range(layers, num_layers, coordinator=False)
        # Without --layers, it must be ready for whatever follows the coordinator's layers.
        layer_range = self._layer_range or LayerRange(1, num_layers, True)
        node.checkpoint.require(layer_range.layers, embedding=False, head=layer_range.head)
        self._instance = secrets.token_hex(8)
        self._weights = part_identities(node.checkpoint)
        drafter = node.checkpoint.drafter
        self._drafter = drafter_identity(drafter) if drafter else None
        self._hardware = node.survey(measure=layers is None)
        self._loaded: _Loaded | None = None

    def run(self, progress: Progress) -> NoReturn:
        """Serve coordinators until the worker is interrupted or refused, or its work fails."""
        try:
            while True:
                with closing(self._join()) as link:
                    self._serve(link, progress)
                # This frees the lost steps, as `Cluster.resume` explains. On the main thread, a
                # signal's exit could be raised inside a finaliser, which would swallow it.
                collector = threading.Thread(target=gc.collect, name="finback-collect")
                collector.start()
                collector.join()
                time.sleep(RETRY_SECONDS)
        finally:
            self._unload()

    def _join(self) -> Link:
        """Dial until the coordinator admits this worker. An unchanged obstacle is logged once."""
        host, port = self._coordinator
        logged = None
        while True:
            try:
                return self._dial()
            except (OSError, UnicodeError, LinkError) as error:
                if str(error) != logged:
                    logged = str(error)
                    _log.info("Waiting for the coordinator at %s %d: %s", host, port, logged)
            time.sleep(RETRY_SECONDS)

    def _dial(self) -> Link:
        _, (host, port, *_) = resolve(*self._coordinator)
        path = secret_path(self._node.options.secret_file, loopback=is_loopback(host))
        secret = read_secret(path)
        with socket.create_connection((host, port), DIAL_SECONDS) as connection:
            if connection.getsockname() == connection.getpeername():  # TCP can dial itself
                raise LinkError("nobody is listening")
            handshake = Handshake(connection, WORKER, secret)
            handshake.send(self._hello())
            verdict = handshake.receive(Verdict)
            if verdict.decision == "refused":
                raise ClusterError(f"The coordinator refused this worker. {verdict.reason}")
            if verdict.decision == "wait":
                raise LinkError(verdict.reason)
            link = handshake.open_link()
        _log.info("%s", f"Joined the coordinator. {verdict.reason}".strip())
        return link

    def _hello(self) -> Hello:
        return Hello(
            host=socket.gethostname(),
            sid=os.getsid(0),
            instance=self._instance,
            weights=self._weights,
            drafter=self._drafter,
            hardware=self._hardware,
            options=self._node.options,
            layer_range=self._layer_range,
            loaded=self._loaded.assignment if self._loaded else None,
        )

    def _serve(self, link: Link, progress: Progress) -> None:
        session = Session(link)
        try:
            assignment = session.assignment()
            loaded = self._load(assignment, _reporting_to(link, progress))
            _log.info("Running layers %s.", assignment.layer_range)
            codec = StepCodec(self._node.checkpoint.config, assignment, loaded.assignment.capacity)
            watch = self._watch if needs_files(loaded.placement) else None
            session.run(loaded.pipeline, loaded.placement, codec, watch)
        except LinkError as error:
            _log.warning("Lost the coordinator: %s. What is loaded is kept for the next.", error)
        except Exception as error:  # a GPU does not recover from a fault, so the process must end
            known = isinstance(error, FinbackError)
            reason = str(error) if known else f"{type(error).__name__}: {error}"
            with suppress(LinkError):
                link.send(Failed(reason=reason))
            if known:
                raise
            _log.exception("The worker failed")
            raise EngineError(f"The worker stopped after {reason}") from error
        finally:
            session.close()

    def _load(self, assignment: Assignment, progress: Progress) -> _Loaded:
        def adopt(placement: Placement, stages: list[LocalStage]) -> _Loaded:
            _log.info("%s", Report(placement, None).as_text())
            shapes = shapes_between_nodes(assignment.capacity)
            return _Loaded(assignment, placement, Pipeline(stages, shapes=shapes, host_ends=True))

        if assignment.layer_range.head and assignment.drafter != self._drafter:
            raise ClusterError(_other_drafter(assignment.drafter, self._drafter))
        if not (self._loaded and self._loaded.serves(assignment)):
            self._unload()
            with self._watch.loading():
                self._loaded = self._node.load(
                    assignment.layer_range,
                    assignment.capacity,
                    assignment.roundings,
                    progress,
                    adopt,
                )
        return self._loaded

    def _unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded.pipeline.close()


def _other_drafter(wanted: str | None, own: str | None) -> str:
    if wanted and own:
        cause = "The worker's drafter differs from the coordinator's."
    else:
        cause = f"Only the {'coordinator' if wanted else 'worker'} has a drafter."
    return f"{cause} The coordinator and the worker with the output need the same --draft."


def _reporting_to(link: Link, progress: Progress) -> Progress:
    """Wrap `progress` so that it also reports to the coordinator.

    Loading goes on if the link is lost, since the next coordinator will want the same layers.
    """
    reported = -math.inf

    def report(task: str, done: int, total: int) -> None:
        nonlocal reported
        progress(task, done, total)
        if time.monotonic() - reported >= PROGRESS_SECONDS or done == total:
            with suppress(LinkError):
                link.send(Loading(task=task, done=done, total=total))
            reported = time.monotonic()

    return report
