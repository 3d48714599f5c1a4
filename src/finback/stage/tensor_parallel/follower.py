"""The program of a rank other than the leader, whose commands it repeats on its own shard.

`python -m finback.stage.tensor_parallel.follower DESCRIPTOR FOLDER MODEL [DRAFTER]`

It has no results to give and nothing to keep, so it exits as soon as the leader's socket closes,
even from inside a collective.
"""

import logging
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import torch
from torch import Tensor

from finback.core.batch import Batch, LogitsEdit
from finback.core.errors import DeviceMemoryError, FinbackError
from finback.core.pausable import Pausable, finish
from finback.core.placement import Shard, StagePlacement
from finback.model.forward import HiddenStates
from finback.ops.operands import Interleaving
from finback.stage.kv_transfer.layout import SavedLayout
from finback.stage.lane import Lane
from finback.stage.local import LocalStage
from finback.stage.tensor_parallel import commands
from finback.stage.tensor_parallel.exchange import Exchange
from finback.stage.tensor_parallel.selftest import SelfTest
from finback.weights.checkpoint import Checkpoint, open_checkpoint
from finback.weights.drafters.opening import with_drafter

_Received = tuple[commands.Message, bytes, Batch]


class _Inbox:
    """The leader's commands in order. Its threads deliver edits and send heartbeats meanwhile."""

    def __init__(self, channel: commands.Channel, folder: Path) -> None:
        self.heartbeat = commands.Heartbeat(state="starting")
        self._channel = channel
        self._folder = folder
        self._queue: SimpleQueue[_Received] = SimpleQueue()
        for work in (self._read, self._beat):
            threading.Thread(target=work, name="finback-rank", daemon=True).start()

    def next(self) -> _Received:
        """A command, its payload, and for a step its spans."""
        return self._queue.get()

    def _read(self) -> NoReturn:
        codec = commands.SpanCodec()
        edits: dict[tuple[int, int], Future[LogitsEdit | None]] = {}
        try:
            while True:
                command, payload = self._channel.receive()
                batch: Batch = ()
                if isinstance(command, commands.Edit):
                    edits.pop((command.number, command.slot)).set_result(command.edit)
                    continue
                if isinstance(command, commands.Launch):
                    batch = codec.unpack(payload)
                    edits |= {(command.number, s.slot): s.late_edit for s in batch if s.late_edit}
                self._queue.put((command, payload, batch))
        except (EOFError, OSError):
            shutil.rmtree(self._folder, ignore_errors=True)  # a leader that was killed could not
            os._exit(0)
        except Exception as error:
            _report(error, self._channel)
            os._exit(1)  # unwinding would wait for collectives that nobody will join

    def _beat(self) -> None:
        with suppress(OSError):
            while True:
                self._channel.send(self.heartbeat)
                time.sleep(commands.HEARTBEAT_SECONDS)


def _follow(inbox: _Inbox, checkpoint: Checkpoint, folder: Path) -> NoReturn:
    load, _, _ = inbox.next()
    assert isinstance(load, commands.Load)
    whole = StagePlacement(layers=load.layers, **load.placement)  # type: ignore[arg-type]
    placement = replace(whole, device=whole.devices[load.rank])
    lane = Lane(placement.device)
    exchange = Exchange(Shard(load.rank, len(whole.devices)), lane.device)
    inbox.heartbeat = commands.Heartbeat(state="loading")
    SelfTest(exchange, lane).run(folder)

    def report(task: str, done: int, total: int) -> None:
        inbox.heartbeat = commands.Heartbeat(state="loading", reports=inbox.heartbeat.reports + 1)

    stage = LocalStage(
        checkpoint,
        placement,
        load.capacity,
        lane=lane,
        roundings=load.roundings,
        progress=report,
        ranks=exchange,
    )
    kv_layers = checkpoint.kv_cache_layers(placement.layers, head=placement.head)
    layout = SavedLayout(*kv_layers, roundings=load.roundings)
    inbox.heartbeat = commands.Heartbeat(state="ready")

    paused: Pausable[object] | None = None
    with lane.current():
        while True:
            match inbox.next():
                case commands.Launch(background=False) as launch, _, batch:
                    finish(_launch(stage, exchange, launch, batch))
                case commands.Launch() as launch, _, batch:
                    paused = _launch(stage, exchange, launch, batch)
                    next(paused, None)
                case commands.Resume(), _, _ if paused:
                    next(paused, None)
                case commands.RestorePiece() as piece, payload, _:
                    stage.restore(commands.unpack_restore(piece, payload, layout))
                case command, _, _:
                    raise RuntimeError(f"the leader sent {command.kind!r} out of turn")


def _launch(
    stage: LocalStage, exchange: Exchange, launch: commands.Launch, batch: Batch
) -> Pausable[object]:
    def received(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return exchange.broadcast(torch.empty(shape, dtype=dtype, device=exchange.device))

    def receive() -> tuple[HiddenStates | None, Tensor | None]:
        hidden = HiddenStates(received(launch.hidden, torch.float32)) if launch.hidden else None
        return hidden, received(launch.outcomes, torch.int32) if launch.outcomes else None

    return stage.launch(batch, receive, Interleaving() if launch.background else None)


def _report(error: Exception, channel: commands.Channel) -> None:
    """Tell the leader, which alone knows whether this is the cause or follows from another."""
    reason, trace = str(error), ""
    if not isinstance(error, FinbackError):
        reason = f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
    memory = isinstance(error, DeviceMemoryError)
    with suppress(OSError):
        channel.send(commands.Failed(reason=reason, out_of_memory=memory, trace=trace))


def main(descriptor: str, folder: str, model: str, drafter: str | None = None) -> NoReturn:
    # systemd and Slurm may signal all of a job's processes, and the leader then drains requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.disable(logging.WARNING)  # the leader logs the same
    channel = commands.Channel(int(descriptor))
    inbox = _Inbox(channel, Path(folder))
    try:
        _follow(inbox, with_drafter(open_checkpoint(model), drafter), Path(folder))
    except Exception as error:
        _report(error, channel)
    while True:  # the leader now kills this process, or else is gone, and the inbox ends it
        inbox.next()


if __name__ == "__main__":
    main(*sys.argv[1:])
