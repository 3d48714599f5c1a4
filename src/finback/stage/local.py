"""A stage in this process. It owns all that it uses, and depends on no ambient device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finback.core.batch import Batch
from finback.core.errors import DeviceError, EngineError
from finback.core.placement import Capacity, StagePlacement
from finback.core.progress import Progress, no_progress
from finback.model.streams import Streams
from finback.ops.interface import Ops
from finback.ops.reference.backend import ReferenceOps
from finback.stage.interface import StepFuture
from finback.stage.loading import load_model
from finback.stage.memory import peak_bytes, release_memory
from finback.stage.runner import Runner
from finback.weights.checkpoint import Checkpoint


class LocalStage:
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: StagePlacement,
        capacity: Capacity,
        *,
        roundings: bool = True,
        progress: Progress = no_progress,
    ) -> None:
        """Load, compile and capture, so that no step ever waits for those."""
        self._device = torch.device(placement.device)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._runner: Runner | None = None
        try:
            with self._on_device():
                self._runner = self._start(checkpoint, placement, capacity, roundings, progress)
        except torch.OutOfMemoryError:
            pass  # reported below, once the traceback has let go of the tensors
        if self._runner is None:
            release_memory(self._device)
            raise DeviceError(
                f"{placement.device} ran out of memory while loading. Another program may be "
                "using it; free it, or lower --ctx, --chunk or --max-streams."
            )

    def step(self, batch: Batch, streams: Streams | None = None) -> StepFuture:
        if self._runner is None:
            raise EngineError("The model is closed.")
        with self._on_device():
            return self._runner.step(batch, streams)

    def peak_bytes(self) -> int:
        return peak_bytes(self._device)

    def close(self) -> None:
        if self._runner is None:
            return
        try:
            if self._stream is not None:
                self._stream.synchronize()
        finally:
            self._runner = None
        release_memory(self._device)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield

    def _start(
        self,
        checkpoint: Checkpoint,
        placement: StagePlacement,
        capacity: Capacity,
        roundings: bool,
        progress: Progress,
    ) -> Runner:
        config, device = checkpoint.config, self._device

        def runner_on(ops: Ops) -> Runner:
            model = load_model(checkpoint, placement, capacity, ops, roundings, progress)
            return Runner(model, config, capacity, device)

        if placement.backend == "reference":
            return runner_on(ReferenceOps(config, device, roundings=roundings))

        from finback.ops.triton.backend import TritonOps  # a CPU install has no Triton

        ops = TritonOps(config, device)
        runner = runner_on(ops)
        if device.type == "cuda":
            sizes = ops.distinct_sizes(capacity.chunk)
            with ops.compiling(progress):
                for rows in sizes:
                    runner.rehearse(rows)
            release_memory(device)  # of the loading and the rehearsals
            for rows in reversed(sizes):
                runner.rehearse(rows)
            runner.capture()
            torch.cuda.current_stream(device).synchronize()
        return runner
