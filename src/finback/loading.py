"""`load` joins a checkpoint, a plan and its stages, here or on workers too, into a `Model`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from finback.api import Model
from finback.core.errors import DeviceMemoryError
from finback.core.paths import expand_home
from finback.core.placement import Backend, Placement
from finback.core.progress import Progress, no_progress
from finback.planner.options import Gibibytes, Options
from finback.planner.place import place
from finback.remote.settings import DEFAULT_GRACE_SECONDS, Address, ClusterSettings
from finback.weights.checkpoint import Checkpoint, open_checkpoint

_log = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str],
    *,
    devices: Sequence[str] | None = None,
    split: Sequence[float] | None = None,
    gpu_vram: Gibibytes | Sequence[Gibibytes] = None,
    host_ram: Gibibytes = None,
    pinned_ram: Gibibytes = None,
    expert_profile: str | os.PathLike[str] | None = None,
    ctx: int | None = None,
    chunk: int | None = None,
    max_streams: int | None = None,
    backend: Backend | None = None,
    roundings: bool = True,
    layers: str | None = None,
    listen: Address | None = None,
    workers: int | None = None,
    spawn_worker: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    secret_file: str | os.PathLike[str] | None = None,
    worker_grace: float = DEFAULT_GRACE_SECONDS,
    dist_activation_bits: int = 32,
    progress: Progress = no_progress,
) -> Model:
    """Load a GGUF file, or "demo". The options mirror the flags, and None leaves one to finback.

    `roundings=False` makes the reference backend skip the model's FP8 and FP4 roundings.

    Any of `layers`, `listen`, `workers` and `spawn_worker` makes this process a coordinator, and
    the call then waits until its workers have joined and loaded.
    """
    options = Options(
        devices=devices,
        split=split,
        gpu_vram=gpu_vram,
        host_ram=host_ram,
        pinned_ram=pinned_ram,
        ctx=ctx,
        chunk=chunk,
        max_streams=max_streams,
        backend=backend,
        roundings=roundings,
    )
    one_program = isinstance(spawn_worker, str | os.PathLike)
    cluster = ClusterSettings(
        layers=layers,
        listen=listen,
        workers=workers,
        spawn_worker=[spawn_worker] if one_program else spawn_worker,  # type: ignore[list-item,arg-type]
        secret_file=secret_file,
        worker_grace=worker_grace,
        dist_activation_bits=dist_activation_bits,
    )
    profile = absolute_path(expert_profile)
    checkpoint = open_checkpoint(model)
    if not cluster.wanted:
        return _load_here(checkpoint, options, profile, progress)

    from finback.remote.coordinator import open_cluster  # these import torch
    from finback.remote.node import ThisNode

    placement, stage = open_cluster(ThisNode(checkpoint, options, profile), cluster, progress)
    return Model(checkpoint.name, checkpoint.vocabulary, placement, stage)


def _load_here(
    checkpoint: Checkpoint, options: Options, profile: Path | None, progress: Progress
) -> Model:
    report = place(checkpoint, options)
    _log.info("%s", report.as_text())

    from finback.stage.assemble import open_stages  # imports torch, so it waits for the checks

    def start(placement: Placement) -> Model:
        stage = open_stages(
            checkpoint,
            placement,
            roundings=options.roundings,
            expert_profile=profile,
            progress=progress,
        )
        return Model(checkpoint.name, checkpoint.vocabulary, placement, stage)

    try:
        return start(report.placement)
    except DeviceMemoryError:
        pass  # measure again only once the traceback has let go of what it holds
    placement = place(checkpoint, options).placement
    _log.warning("Memory ran out while loading. Planned again: %s", placement.reason)
    return start(placement)


def absolute_path(name: str | os.PathLike[str] | None) -> Path | None:
    """The working directory may have changed by the time that the model closes."""
    return None if name is None else expand_home(name).absolute()
