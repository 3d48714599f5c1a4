"""The check of a GPU's kernels before the first load that uses them, and the fallbacks from it.

It runs before any weights load, while the GPU's memory is still free. A stage is given only kernels
that have passed on its card.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from finback.core.errors import DeviceError
from finback.core.placement import Graphs, KernelChoice, Placement, Shard, StagePlacement
from finback.core.progress import Progress
from finback.doctor.card_record import Card, Record, digest, read_record, remember
from finback.ops.backend import BACKENDS
from finback.stage.runner.graph_check import warn_of_wrong
from finback.weights.checkpoint import Checkpoint

REPORT_IT = "Please report this, with the output of `finback doctor --kernels`."

_log = logging.getLogger(__name__)


def with_proven_kernels(
    checkpoint: Checkpoint, placement: Placement, progress: Progress, *, check: bool
) -> Placement:
    """Give each GPU's stage its card's kernels and settings, after any `check` that is due.

    Raises `DeviceError` if no kernels give right results on a card, or a stage needs expert offload
    that has failed the full check there.
    """
    on_card: dict[Card, list[StagePlacement]] = {}
    for stage in placement.stages:
        if BACKENDS[stage.backend].gpu_kernels and (card := Card.of(stage.device)):
            on_card.setdefault(card, []).append(stage)
    proven = {}
    for card, stages in on_card.items():
        record = read_record(card)
        # ROCm is reported to replay wrongly in some processes only, so no earlier check counts.
        graphs: Graphs = "checked" if check and card.hip else "on"
        allowed = [_avoiding_faults(card, record, stage) for stage in stages] if check else stages
        if check:
            chunk = placement.capacity.chunk
            record, replays_rightly = _prove(card, record, checkpoint, stages, chunk, progress)
            graphs = graphs if replays_rightly else "off"
        _log_choice(card, record.choice)
        for planned, stage in zip(stages, allowed, strict=True):
            proven[planned] = replace(
                stage,
                graphs="off" if stage.graphs == "off" else graphs,
                kernels=record.choice.kernels,
                tuned=json.dumps(record.choice.settings),
            )
    return replace(placement, stages=tuple(proven.get(each, each) for each in placement.stages))


def _avoiding_faults(card: Card, record: Record, stage: StagePlacement) -> StagePlacement:
    """Keep a stage from any kind of expert offload that the full check has found wrong.

    The CPU's help can be dropped where it changes no result, and so unless the user asked for it.
    """
    faults, found = record.offload_faults, f"`finback doctor --kernels` found that on {card.name}"
    if stage.hybrid and "gpu" in faults:
        raise DeviceError(
            f"{found} expert offload goes wrong: {faults['gpu']}. Run it again once that is "
            "mended, or use GPUs that hold every expert, or run slowly, with --devices cpu."
        )
    if not (stage.cpu_assists and "cpu" in faults):
        return stage
    problem = f"{found} the CPU's help with cold experts goes wrong: {faults['cpu']}."
    if not stage.exact_assist:
        raise DeviceError(f"{problem} Leave out --cold-experts cpu.")
    _log.warning("%s Running as with --cold-experts gpu, more slowly.", problem)
    return replace(stage, cpu_assists=False)


def _prove(
    card: Card,
    record: Record,
    checkpoint: Checkpoint,
    stages: Sequence[StagePlacement],
    chunk: int,
    progress: Progress,
) -> tuple[Record, bool]:
    """Find the first of a record's choice and its fallbacks that passes for all of the stages.

    Also returns whether every graph that it compared was right.
    """
    from finback.doctor.kernel_check import (  # these import Triton
        Coverage,
        check_kernels,
        fallbacks,
    )
    from finback.doctor.random_model import Blueprint

    if record.fault:  # the short check may not reach it
        raise DeviceError(
            f"`finback doctor --kernels` found no right kernels on {card.name}: {record.fault}. "
            "Run it again once that is mended, or run slowly, with --backend reference."
        )
    faults: list[str] = []
    ranks = [(stage, device) for stage in stages for device in stage.devices]
    for choice in fallbacks(record.choice.kernels, record.choice, stages[0].device):
        if faults:
            _log.warning("On %s, %s. Trying %s.", card.name, faults[-1], choice)
        tried, replays_rightly = record.choosing(choice), True
        for stage, device in ranks:
            shard = Shard(0, len(stage.devices))  # all ranks run the first one's choice
            blueprint = Blueprint(checkpoint, stage.layers, stage.head, stage.hybrid, shard)
            replays = stage.graphs != "off" and not card.hip
            coverage = Coverage(chunk=chunk, graphs=replays, prompt_graphs=stage.prompt_graphs)
            if (name := digest(Card.of(device), blueprint.describe(), coverage)) in tried.passed:
                continue
            diagnosis = check_kernels(blueprint, device, choice, coverage, progress)
            if diagnosis.fault:
                faults.append(diagnosis.fault)
                break
            if diagnosis.wrong_graphs:
                warn_of_wrong(card.name, diagnosis.wrong_graphs)
                replays_rightly = False
            else:
                tried = tried.passing(name)
        else:
            if tried != record:
                remember(card, tried)
            return tried, replays_rightly
    raise DeviceError(
        f"No kernels give right results on {card.name}: {faults[-1]}. {REPORT_IT} "
        "The model can still run, slowly, with --backend reference."
    )


def _log_choice(card: Card, choice: KernelChoice) -> None:
    if choice.kernels != "native":
        _log.warning(
            "Running %s, which are slower, since others failed a check on %s. %s",
            choice,
            card.name,
            REPORT_IT,
        )
    elif choice.settings:
        _log.info("Using the launch settings that `finback tune` chose for %s.", card.name)
