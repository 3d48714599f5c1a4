"""Rank 0 of a tensor split, which stands for the whole stage in a pipeline.

Every rank computes the same hidden states, KV cache and tokens, so the leader's own are the
stage's. It sends each command before it acts on it, and so never waits for a rank that has not
been told.
"""

import itertools
import tempfile
import threading
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from finback.core.batch import Batch, LogitsEdit, Span
from finback.core.pausable import Pausable
from finback.core.placement import Capacity, Shard, StagePlacement
from finback.core.progress import Progress, no_progress
from finback.model.forward import HiddenStates
from finback.ops.operands import Interleaving
from finback.stage.interface import StepFuture
from finback.stage.kv_transfer.layout import SavedLayout
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.pipeline.interface import StepInputs
from finback.stage.tensor_parallel import commands
from finback.stage.tensor_parallel.exchange import Exchange
from finback.stage.tensor_parallel.selftest import SelfTest
from finback.stage.tensor_parallel.supervisor import POLL_SECONDS, Supervisor
from finback.stage.tensor_parallel.watchdog import allowance
from finback.weights.checkpoint import Checkpoint

SELF_TEST_SECONDS = 60.0  # NCCL takes long to start on many GPUs


class LeaderStage(LocalStage):
    """A stage on all of `placement.devices`, for which it starts and owns the other ranks."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: StagePlacement,
        capacity: Capacity,
        *,
        roundings: bool = True,
        progress: Progress = no_progress,
    ) -> None:
        """Start the followers, test the exchange, and load every rank's shard at the same time."""
        lane = Lane(placement.device)
        kv_layers = checkpoint.kv_cache_layers(placement.layers, head=placement.head)
        self._layout = SavedLayout(*kv_layers, roundings=roundings)
        self._spans = commands.SpanCodec()
        self._numbers = itertools.count()
        self._exchange = Exchange(Shard(0, len(placement.devices)), lane.device)

        def report(task: str, done: int, total: int) -> None:
            self._supervisor.check()  # or a follower's failure would wait for this rank's weights
            self._supervisor.note_progress()
            progress(task, done, total)

        with ExitStack() as undo:
            folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="finback-ranks-"))
            undo.callback(self._exchange.abort)  # which waits for the CUDA graphs to be freed
            files = [checkpoint, *([checkpoint.drafter.checkpoint] if checkpoint.drafter else [])]
            arguments = [folder, *(str(each.path.absolute()) for each in files)]
            tables = placement.engram_bytes  # which the driver pins, and so reads, in one call
            self._supervisor = Supervisor(placement.devices, self._exchange, arguments, tables)
            undo.callback(self._supervisor.close)
            self._assign(placement, capacity, roundings)
            self._test_exchange(lane, Path(folder))
            with self._supervisor.together():
                super().__init__(
                    checkpoint,
                    placement,
                    capacity,
                    lane=lane,
                    roundings=roundings,
                    progress=report,
                    ranks=self._exchange,
                )
            undo.callback(super().close)
            self._supervisor.finish_loading()
            self._closing = undo.pop_all()

    @property
    def failure(self) -> str | None:
        return str(failure) if (failure := self._supervisor.failure) else super().failure

    def launch(
        self, batch: Batch, receive: StepInputs, interleaving: Interleaving | None
    ) -> Pausable[StepFuture]:
        supervisor = self._supervisor
        supervisor.check()
        hidden, outcomes = receive()  # if they were lost, the followers never hear of the step
        seconds = allowance(
            batch,
            len(self._placement.layers) + 1,  # the head counts as a layer
            pauses=interleaving is not None,
            disk_rows=self._tables.disk_rows * len(self._placement.devices),
        )
        timing = partial(supervisor.watchdog.timing, self.lane, batch, seconds)
        with supervisor.together():
            for span in batch:  # which may be gigabytes, and so is not timed
                self._send_restore(span)
            with timing():
                work = self._announce(batch, hidden, outcomes, interleaving)
        del hidden  # which the step frees once it has copied them
        while True:
            with supervisor.together(), timing():
                try:
                    next(work)
                except StopIteration as end:
                    launched: StepFuture = end.value
                    break
            yield
            supervisor.send(commands.Resume())
        for span in batch if self.has_head else ():
            span.wait_for_edit()  # raises if it was lost, now that the ranks are in step again
        return launched

    def restore(self, span: Span, *, background: bool = False) -> StepFuture:
        self._supervisor.check()
        restored = super().restore(span)  # first, since it checks the span and needs no other rank
        self._send_restore(span)
        return restored

    def close(self) -> None:
        self._closing.close()

    def _assign(self, placement: StagePlacement, capacity: Capacity, roundings: bool) -> None:
        fields = asdict(placement)
        layers = fields.pop("layers")
        for rank in range(1, len(placement.devices)):
            load = commands.Load(
                rank=rank, layers=layers, placement=fields, capacity=capacity, roundings=roundings
            )
            self._supervisor.send(load, rank=rank)

    def _test_exchange(self, lane: Lane, folder: Path) -> None:
        """Run the self-test on a thread that can be left behind, since NCCL may hang for good."""
        test, outcome = SelfTest(self._exchange, lane), Future[None]()

        def run() -> None:
            try:
                test.run(folder)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self._supervisor.wait_until_past("starting")
        threading.Thread(target=run, name="finback-selftest", daemon=True).start()
        for _ in range(round(SELF_TEST_SECONDS / POLL_SECONDS)):
            if wait([outcome], POLL_SECONDS).done:
                return outcome.result()
            self._supervisor.check()
        raise test.failure(f"did not finish in {SELF_TEST_SECONDS:.0f} seconds")

    def _announce(
        self,
        batch: Batch,
        hidden: HiddenStates | None,
        outcomes: Tensor | None,
        interleaving: Interleaving | None,
    ) -> Pausable[StepFuture]:
        """Give the followers a step with its inputs, and return this rank's own launch of it."""
        if not self.has_head:
            batch = [replace(span, logits_edit=None, late_edit=None) for span in batch]
        launch = commands.Launch(
            number=next(self._numbers),
            background=interleaving is not None,
            hidden=tuple(hidden.values.shape) if hidden else None,
            outcomes=None if outcomes is None else tuple(outcomes.shape),
        )
        self._supervisor.send(launch, self._spans.pack(batch))
        batch = [self._sharing_edit(launch.number, span) for span in batch]
        if hidden:
            self._exchange.broadcast(hidden.values)
        if outcomes is not None:
            self._exchange.broadcast(outcomes)
        return super().launch(batch, lambda: (hidden, outcomes), interleaving)

    def _sharing_edit(self, number: int, span: Span) -> Span:
        """Have a span's logits edit reach the followers as soon as it is known."""
        tell = partial(commands.Edit, number=number, slot=span.slot)
        if span.late_edit is None:
            if span.logits_edit:
                self._supervisor.send(tell(edit=span.logits_edit))
            return span
        shared: Future[LogitsEdit | None] = Future()

        def share(late: Future[LogitsEdit | None]) -> None:
            edit = None
            with suppress(Exception):  # all ranks finish the step without it, and `launch` raises
                edit = late.result()
            self._supervisor.send(tell(edit=edit))
            shared.set_result(edit)

        span.late_edit.add_done_callback(share)
        return replace(span, late_edit=shared)

    def _send_restore(self, span: Span) -> None:
        for piece, payload in commands.pack_restore(span, self._layout):
            self._supervisor.send(piece, payload)
