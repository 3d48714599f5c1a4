"""`load` joins a checkpoint, a plan and its stages, here or on workers too, into a `Model`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from finback.api import Model
from finback.core.errors import OptionError
from finback.core.placement import BackendName, ColdExperts, Placement
from finback.core.progress import Progress, no_progress
from finback.core.units import MIB
from finback.core.user_input import Address
from finback.engine.cache.settings import CacheSettings, DiskSettings
from finback.engine.speculation.settings import Speculation
from finback.model.drafters.footprint import proposed_drafts
from finback.ops.backend import BACKENDS
from finback.planner.options import (
    DEFAULT_DISK_SPACE_MB,
    DEFAULT_GRACE_SECONDS,
    OPTIONS,
    Gibibytes,
    Options,
)
from finback.planner.preflight import load_or_plan_again, place
from finback.stage.interface import Stage
from finback.stage.kv_transfer.layout import SavedLayout
from finback.stage.watched import watched
from finback.weights.checkpoint import Checkpoint, open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.identity import kv_cache_keys, part_identities
from finback.weights.watch import FileWatch, open_watched

Identities = Callable[[], Mapping[str, str]]
"""Gives the identity of each part of the weights. That reads them, so only a disk cache asks."""

_log = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str],
    *,
    devices: Sequence[str] | None = None,
    split: Sequence[float] | str | None = None,
    tensor_parallel: int | None = None,
    gpu_vram: Gibibytes | Sequence[Gibibytes] = None,
    host_ram: Gibibytes = None,
    pinned_ram: Gibibytes = None,
    cold_experts: ColdExperts | None = None,
    expert_profile: str | os.PathLike[str] | None = None,
    prefix_cache: bool = True,
    kv_ram: Gibibytes = None,
    kv_disk_dir: str | os.PathLike[str] | None = None,
    kv_disk_space_mb: int | None = None,
    speculation: bool | None = None,
    draft: str | os.PathLike[str] | None = None,
    ctx: int | None = None,
    chunk: int | None = None,
    max_streams: int | None = None,
    pool_tokens: int | None = None,
    backend: BackendName | None = None,
    graphs: bool = True,
    kernel_check: bool = True,
    roundings: bool = True,
    layers: str | None = None,
    listen: Address | None = None,
    workers: int | None = None,
    spawn_worker: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    secret_file: str | os.PathLike[str] | None = None,
    worker_grace: float = DEFAULT_GRACE_SECONDS,
    replan: bool = False,
    dist_activation_bits: int = 32,
    progress: Progress = no_progress,
) -> Model:
    """Load a model from a file, a folder, a pulled name or "demo".

    The keywords mirror the loading flags, and None leaves a choice to finback.
    `roundings=False` makes the reference backend skip the model's FP8 and FP4 roundings.
    Speculation is on by default, except on that backend, where it may change the last bits.

    Any of `layers`, `listen`, `workers` and `spawn_worker` makes this process a coordinator, and
    the call then waits until its workers have joined and loaded.
    """
    arguments = locals()
    options = Options(**{name: arguments[name] for name in OPTIONS})
    _make_cache_folder(options.cache_folder)
    checkpoint, watch = open_watched(lambda: with_drafter(open_checkpoint(model), options.draft))
    open_stage = partial(_load_cluster, watch) if options.wants_workers else _load_here
    with ExitStack() as undo:
        undo.callback(watch.close)
        with watch.loading():
            placement, stage, identities = open_stage(checkpoint, options, progress)
            undo.callback(stage.close)
            cache = _cache_settings(checkpoint, placement, options, identities)
        drafting = _speculation(checkpoint, placement, options.speculation)
        stage = watched(stage, placement, watch)
        lead = checkpoint.config.decoder_lead
        loaded = Model(
            checkpoint.name, checkpoint.vocabulary, placement, stage, cache, drafting, lead
        )
        undo.pop_all()
    return loaded


def _load_cluster(
    watch: FileWatch, checkpoint: Checkpoint, options: Options, progress: Progress
) -> tuple[Placement, Stage, Identities]:
    from finback.remote.coordinator import open_cluster  # these import torch
    from finback.remote.node import ThisNode

    node = ThisNode(checkpoint, options)
    placement, cluster = open_cluster(node, progress, watch)
    return placement, cluster, lambda: cluster.weights


def _load_here(
    checkpoint: Checkpoint, options: Options, progress: Progress
) -> tuple[Placement, Stage, Identities]:
    report = place(checkpoint, options)
    _log.info("%s", report.as_text())

    # These import torch, so they wait for the checks.
    from finback.doctor.first_load import with_proven_kernels
    from finback.stage.assemble import open_stages

    def start(placement: Placement) -> tuple[Placement, Stage]:
        placement = with_proven_kernels(checkpoint, placement, progress, check=options.kernel_check)
        return placement, open_stages(
            checkpoint,
            placement,
            roundings=options.roundings,
            expert_profile=options.profile_path,
            progress=progress,
        )

    placement, stage = load_or_plan_again(
        start, report.placement, lambda: place(checkpoint, options).placement
    )
    return placement, stage, lambda: part_identities(checkpoint)


def _make_cache_folder(folder: Path | None) -> None:
    """Make the disk cache's folder before the weights load, so that a bad name costs no load."""
    if folder is None:
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot keep the prefix cache in {folder}: {error.strerror}.") from None


def _cache_settings(
    checkpoint: Checkpoint, placement: Placement, options: Options, identities: Identities
) -> CacheSettings | None:
    if placement.cache_bytes is None:
        return None
    if options.cache_folder is None:
        return CacheSettings(host_bytes=placement.cache_bytes)
    layers, roundings = checkpoint.config.layers, options.roundings
    link_bits = options.dist_activation_bits if options.wants_workers else 32
    keys = kv_cache_keys(
        identities(), layers, roundings=roundings, link_bits=link_bits, drafter=checkpoint.drafter
    )
    form = SavedLayout(*checkpoint.kv_cache_layers(range(layers), head=True), roundings=roundings)
    disk = DiskSettings(
        folder=options.cache_folder,
        budget_bytes=(options.kv_disk_space_mb or DEFAULT_DISK_SPACE_MB) * MIB,
        layer_keys=keys,
        page_bytes=form.pages.widths,
        snapshot_bytes=form.snapshot.widths,
    )
    return CacheSettings(host_bytes=placement.cache_bytes, disk=disk)


def _speculation(
    checkpoint: Checkpoint, placement: Placement, wanted: bool | None
) -> Speculation | None:
    if checkpoint.drafter:
        return Speculation(proposed=proposed_drafts(checkpoint.drafter.design))
    if wanted is None:
        wanted = all(BACKENDS[stage.backend].batch_invariant for stage in placement.stages)
    return Speculation() if wanted else None
