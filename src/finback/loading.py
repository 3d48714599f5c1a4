"""`load` joins a checkpoint, a plan and its stages, here or on workers too, into a `Model`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from finback.api import Model
from finback.core.errors import OptionError
from finback.core.placement import BackendName, ColdExperts, Placement
from finback.core.progress import Progress, no_progress
from finback.core.units import MIB
from finback.core.user_input import expand_home
from finback.engine.cache.settings import CacheSettings, DiskSettings
from finback.engine.speculation.settings import Speculation
from finback.model.drafters.footprint import proposed_drafts
from finback.ops.backend import BACKENDS
from finback.planner.options import DEFAULT_DISK_SPACE_MB, Gibibytes, LoadOptions, Options
from finback.planner.preflight import load_or_replan, place
from finback.remote.settings import DEFAULT_GRACE_SECONDS, Address, ClusterSettings
from finback.stage.interface import Stage
from finback.stage.kv_transfer.layout import SavedLayout
from finback.weights.checkpoint import Checkpoint, open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.identity import part_identities, state_keys

Identities = Callable[[], Mapping[str, str]]  # only a cache on disk pays for sampling them

_log = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str],
    *,
    devices: Sequence[str] | None = None,
    split: Sequence[float] | None = None,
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
    backend: BackendName | None = None,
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
    """Load a file, a folder, a pulled name or "demo". Options mirror the flags; None is default.

    `roundings=False` makes the reference backend skip the model's FP8 and FP4 roundings.
    Speculation is on by default, except on that backend, where it may change the last bits.

    Any of `layers`, `listen`, `workers` and `spawn_worker` makes this process a coordinator, and
    the call then waits until its workers have joined and loaded.
    """
    options = LoadOptions(
        devices=devices,
        split=split,
        gpu_vram=gpu_vram,
        host_ram=host_ram,
        pinned_ram=pinned_ram,
        cold_experts=cold_experts,
        prefix_cache=prefix_cache,
        kv_ram=kv_ram,
        kv_disk_dir=kv_disk_dir,
        kv_disk_space_mb=kv_disk_space_mb,
        speculation=speculation,
        draft=draft,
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
    disk = _disk_settings(absolute_path(kv_disk_dir), kv_disk_space_mb)
    checkpoint = with_drafter(open_checkpoint(model), draft)

    def assemble(placement: Placement, stage: Stage, weights: Identities) -> Model:
        try:
            bits = dist_activation_bits if cluster.wanted else 32
            cache = _cache_settings(checkpoint, placement, disk, weights, roundings, bits)
            drafting = _speculation(checkpoint, placement, speculation)
            return Model(checkpoint.name, checkpoint.vocabulary, placement, stage, cache, drafting)
        except BaseException:
            stage.close()
            raise

    if not cluster.wanted:
        placement, stage = _load_here(checkpoint, options, profile, progress)
        return assemble(placement, stage, lambda: part_identities(checkpoint))

    from finback.remote.coordinator import open_cluster  # these import torch
    from finback.remote.node import ThisNode

    placement, nodes = open_cluster(ThisNode(checkpoint, options, profile), cluster, progress)
    return assemble(placement, nodes, lambda: nodes.weights)


def _load_here(
    checkpoint: Checkpoint, options: Options, profile: Path | None, progress: Progress
) -> tuple[Placement, Stage]:
    report = place(checkpoint, options)
    _log.info("%s", report.as_text())

    from finback.stage.assemble import open_stages  # imports torch, so it waits for the checks

    def start(placement: Placement) -> tuple[Placement, Stage]:
        return placement, open_stages(
            checkpoint,
            placement,
            roundings=options.roundings,
            expert_profile=profile,
            progress=progress,
        )

    return load_or_replan(start, report.placement, lambda: place(checkpoint, options).placement)


def _disk_settings(folder: Path | None, space_mb: int | None) -> DiskSettings | None:
    """Still without its keys and sizes. The folder is made now, lest a bad name cost a load."""
    if folder is None:
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot keep the prefix cache in {folder}: {error.strerror}.") from None
    budget = (space_mb or DEFAULT_DISK_SPACE_MB) * MIB
    return DiskSettings(
        folder=folder, budget_bytes=budget, layer_keys=(), page_bytes={}, snapshot_bytes={}
    )


def _cache_settings(
    checkpoint: Checkpoint,
    placement: Placement,
    disk: DiskSettings | None,
    weights: Identities,
    roundings: bool,
    link_bits: int,
) -> CacheSettings | None:
    if placement.cache_bytes is None:
        return None
    if disk:
        layers, drafter = checkpoint.config.layers, checkpoint.drafter
        keys = state_keys(
            weights(), layers, roundings=roundings, link_bits=link_bits, drafter=drafter
        )
        form = SavedLayout(*checkpoint.stateful(range(layers), head=True), roundings=roundings)
        disk = replace(
            disk, layer_keys=keys, page_bytes=form.pages.widths, snapshot_bytes=form.snapshot.widths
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


def absolute_path(name: str | os.PathLike[str] | None) -> Path | None:
    """The working directory may have changed by the time that the model closes."""
    return None if name is None else expand_home(name).absolute()
